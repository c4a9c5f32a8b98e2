"""Writing a checkpoint in another tool's format, in one process: one file for each target."""
