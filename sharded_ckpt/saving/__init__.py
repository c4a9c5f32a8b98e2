"""A save: describe, plan, write, copy, commit."""
