"""Our own format: a folder with a manifest and a data file for each rank. See docs/format.md."""
