"""A load: find, match, read or receive, install."""
