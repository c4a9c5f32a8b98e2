"""Where a data loader is in its epoch, and how it goes on from there on any number of ranks."""
