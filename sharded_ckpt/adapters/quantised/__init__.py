"""Tensors that are made of other tensors, such as codes and scales. docs/format.md says how they are stored."""
