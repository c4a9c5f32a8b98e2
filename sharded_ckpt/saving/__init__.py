"""A save: capture, agree, stage, write, commit. `saver.py` is the way in."""
