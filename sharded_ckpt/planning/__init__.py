"""Pure functions on plain data: no I/O, no tensors, no process group."""
