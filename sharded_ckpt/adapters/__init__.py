"""Live objects <-> trees of plain values and named boxes. Each library has one file."""
