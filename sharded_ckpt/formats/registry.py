"""Other tools' formats: how each is recognised, read and written."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from sharded_ckpt.formats import safetensors, torchsnapshot
from sharded_ckpt.formats.accelerate import reader as accelerate_reader
from sharded_ckpt.formats.accelerate import writer as accelerate_writer
from sharded_ckpt.formats.base import OutputFile
from sharded_ckpt.formats.contents import Contents
from sharded_ckpt.formats.dcp import reader as dcp_reader
from sharded_ckpt.formats.dcp import writer as dcp_writer
from sharded_ckpt.formats.deepspeed import reader as deepspeed_reader
from sharded_ckpt.formats.foreign.finder import FileFinder
from sharded_ckpt.formats.foreign.source import ForeignSource
from sharded_ckpt.formats.foreign.spans import FREE_BYTES, MAX_GROWTH, Span, UnreadableError, parsing
from sharded_ckpt.formats.hugging_face import writer as hugging_face_writer
from sharded_ckpt.formats.torch_save import lightning
from sharded_ckpt.formats.torch_save import reader as torch_reader
from sharded_ckpt.formats.torch_save import writer as torch_writer
from sharded_ckpt.state.stored import size_of


class Format(NamedTuple):
    marker: str = ""  # pattern of a name that only such a folder holds; a subfolder's name ends with a slash
    describe_folder: Callable[[FileFinder], ForeignSource | None] | None = None
    suffixes: tuple[str, ...] = ()  # if a checkpoint is one file
    describe_file: Callable[[Span], ForeignSource | None] | None = None
    lay_out: Callable[[Contents], Iterator[OutputFile]] | None = None  # last comes the file that completes the rest
    files: str = ""  # pattern of the names that `lay_out` gives, if a checkpoint is a folder


# The most particular first: the later ones go by common names.
FORMATS = {
    "torchsnapshot": Format(r"\.snapshot_metadata", torchsnapshot.describe),
    "dcp": Format(dcp_reader.MARKER, dcp_reader.describe, lay_out=dcp_writer.lay_out, files=dcp_writer.FILES),
    "accelerate": Format(
        accelerate_reader.MARKER,
        accelerate_reader.describe,
        lay_out=accelerate_writer.lay_out,
        files=accelerate_writer.FILES,
    ),
    # That reader also reads these two, which are parts of Accelerate's folders.
    "deepspeed": Format(deepspeed_reader.MARKER),
    "hf": Format(lay_out=hugging_face_writer.lay_out, files=hugging_face_writer.FILES),
    "olmo": Format(r"model\.pt|optim\.pt", torch_reader.describe_olmo),
    "safetensors": Format(
        suffixes=(".safetensors",), describe_file=safetensors.describe_file, lay_out=safetensors.lay_out
    ),
    "pt": Format(suffixes=(".pt", ".pth"), describe_file=torch_reader.describe_file, lay_out=torch_writer.lay_out),
    "ckpt": Format(suffixes=(".ckpt",), lay_out=lightning.lay_out),
}
FOLDER_MARKER = re.compile("|".join(each.marker for each in FORMATS.values() if each.marker))
FILE_SUFFIXES = tuple(suffix for each in FORMATS.values() for suffix in each.suffixes)


def describe_foreign(finder: FileFinder, file: str | None) -> ForeignSource | None:
    """The checkpoint that is the finder's folder, or one file in it. None if the folder is no tool's that we know."""
    with parsing(finder.where(file or "")):
        in_folder = (each.describe_folder(finder) for each in FORMATS.values() if each.describe_folder)
        source = next(filter(None, in_folder), None) if file is None else finder.read(file, _describe_file)
        if source is not None:
            source.files = finder.files
            _require_bounded(source)
    return source


def _require_bounded(source: ForeignSource) -> None:
    """An index could name the same bytes any number of times, and `read` would allocate for each."""
    described = sum(map(size_of, source.inventory()[0]))
    if described > FREE_BYTES + MAX_GROWTH * sum(facts.size or 0 for facts in source.files.values()):
        raise ValueError(f"its tensors are over {MAX_GROWTH} times as large as its files")


def _describe_file(file: Span) -> ForeignSource:
    for source in filter(None, (each.describe_file(file) for each in FORMATS.values() if each.describe_file)):
        return source
    raise UnreadableError(
        f"{file.where} is not a checkpoint: it is neither a torch.save file nor a safetensors file. Pass the folder "
        "if it is part of one, and unpack it if it is compressed."
    )
