"""Equality that also demands equal types, dtypes and bits."""

import struct
from collections import OrderedDict, deque

import numpy as np
import torch


def bits(tensor):
    return tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().reshape(-1).view(torch.uint8)


def assert_identical(actual, expected, where="value"):
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), f"{where}: {actual!r} is no tensor"
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert not expected.numel() or torch.equal(bits(actual), bits(expected)), f"{where}: {actual} != {expected}"
        return
    assert type(actual) is type(expected), f"{where}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{where}: {actual.keys() ^ expected.keys()}"
        if isinstance(expected, OrderedDict):
            assert list(actual) == list(expected), where
        for key in expected:
            assert_identical(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple | deque):
        assert len(actual) == len(expected), where
        for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
            assert_identical(a, b, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected), f"{where}: {actual} != {expected}"
    else:
        assert actual == expected, f"{where}: {actual!r} != {expected!r}"
