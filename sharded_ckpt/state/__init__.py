"""The state tree that adapters, formats, saves and loads all speak."""
