"""Tells the formats apart. A file is known by its first bytes, and a folder by the names in it."""

import math

from sharded_ckpt.formats.foreign import accelerate, dcp, safetensors_file, torch_file, torch_save, torchsnapshot
from sharded_ckpt.formats.foreign.source import ForeignSource, weights_source
from sharded_ckpt.formats.foreign.spans import FREE_BYTES, MAX_GROWTH, Span, Unusable, parsing
from sharded_ckpt.formats.foreign.survey import Survey

# The most particular first: the last ones go by common names. `accelerate` also finds DeepSpeed's own folders.
_FOLDERS = (torchsnapshot.describe, dcp.describe, accelerate.describe, torch_save.describe_olmo)


def describe(survey: Survey, file: str | None) -> ForeignSource | None:
    """The checkpoint that is the surveyed folder, or one file in it. None if the folder is no tool's that we know."""
    with parsing(survey.where(file or "")):
        if file is None:
            source = next(filter(None, (attempt(survey) for attempt in _FOLDERS)), None)
        else:
            source = survey.read(file, _describe_file)
        if source is not None:
            source.files = survey.files
            _require_bounded(source)
    return source


def _require_bounded(source: ForeignSource) -> None:
    """An index could name the same bytes any number of times, and `read` would allocate for each."""
    described = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in source.inventory()[0])
    if described > FREE_BYTES + MAX_GROWTH * sum(facts.size or 0 for facts in source.files.values()):
        raise ValueError(f"its tensors are over {MAX_GROWTH} times as large as its files")


def _describe_file(file: Span) -> ForeignSource:
    if safetensors_file.is_safetensors_file(file):
        return weights_source("a safetensors file", safetensors_file.parse(file).tensors)
    if torch_file.is_torch_file(file):
        return torch_save.describe_file(file)
    raise Unusable(
        f"{file.where} is not a checkpoint: it is neither a torch.save file nor a safetensors file. Pass the folder "
        "if it is part of one, and unpack it if it is compressed."
    )
