"""Checkpoints that are files written by `torch.save`."""
