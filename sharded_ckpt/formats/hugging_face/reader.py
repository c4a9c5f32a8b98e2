"""Weights as Hugging Face's libraries save them: one file, or several with an index."""

from typing import Any

import msgspec

from sharded_ckpt.formats.foreign import safetensors_file
from sharded_ckpt.formats.foreign.finder import FileFinder
from sharded_ckpt.formats.foreign.spans import Span, damaged, inside
from sharded_ckpt.formats.foreign.torch_file import parse_dict

_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
_SUFFIXES = (".safetensors", ".safetensors.index.json", ".bin", ".bin.index.json")
WEIGHTS_FILES = [stem + suffix for stem in _STEMS for suffix in _SUFFIXES]  # in order of preference


class _WeightMap(msgspec.Struct):
    weight_map: dict[str, str]


def read_weights(finder: FileFinder, name: str) -> dict[str, Any]:
    if not name.endswith(".index.json"):
        return finder.read(name, _parse_weights)
    file_of = finder.read(name, _parse_index)
    files = sorted(set(file_of.values()))
    held = dict(zip(files, finder.read_all(files, _parse_weights, shards=True), strict=True))
    for key, file in file_of.items():
        if key not in held[file]:
            raise damaged(finder.where(file), f"it lacks {key}, which {name} says it holds")
    return {key: held[file][key] for key, file in file_of.items()}


def _parse_index(file: Span) -> dict[str, str]:
    listed = msgspec.json.decode(file.whole(), type=_WeightMap).weight_map
    return {key: inside(name, file.where) for key, name in listed.items()}


def _parse_weights(file: Span) -> dict[str, Any]:
    return safetensors_file.parse(file).tensors if file.name.endswith(".safetensors") else parse_dict(file)
