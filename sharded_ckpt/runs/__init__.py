"""A run of checkpoints: what a folder holds, which is the newest, what to delete, and when to save on a signal."""
