"""Stored files <-> a tree of plain values and `StoredTensor`s."""
