"""`.safetensors`: one module's weights, written a piece at a time."""

import json
from collections.abc import Mapping
from itertools import groupby

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.export.contents import Contents
from sharded_ckpt.export.destination import Output
from sharded_ckpt.export.opened import AnyTensor
from sharded_ckpt.formats.datafile import SAFETENSORS_DTYPES
from sharded_ckpt.memory import DTYPE_NAMES, bytes_of

Weights = Mapping[str, AnyTensor]


def write(contents: Contents, output: Output) -> None:
    """The format has no ties, so a tied weight is written under each of its names, as `load_state_dict` wants it."""
    write_files({"": contents.weights()}, contents, output)


def write_files(files: Mapping[str, Weights], contents: Contents, output: Output) -> None:
    # Wider elements first, which keeps every tensor aligned.
    ordered = {
        file: dict(sorted(weights.items(), key=lambda item: -contents.dtype_of(item[1]).itemsize))
        for file, weights in files.items()
    }
    headers = {file: _header(weights, contents) for file, weights in ordered.items()}
    file_of = [file for file, weights in ordered.items() for _ in weights]
    pieces = contents.pieces([tensor for weights in ordered.values() for tensor in weights.values()])
    for file, its_pieces in groupby(pieces, lambda piece: file_of[piece.number]):
        with output.create(file) as stream:
            stream.write(headers.pop(file))
            for piece in its_pieces:
                stream.write(bytes_of(piece.data))
    for file, header in headers.items():  # all of its tensors are empty
        with output.create(file) as stream:
            stream.write(header)


def _header(weights: Weights, contents: Contents) -> bytes:
    listing: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in weights.items():
        dtype = contents.dtype_of(tensor)
        if dtype not in SAFETENSORS_DTYPES or name in listing:
            what = "its name" if name in listing else f"the dtype {DTYPE_NAMES.get(dtype, dtype)}"
            raise CheckpointError(f"{name} cannot go in a safetensors file because of {what}. Export it as .pt.")
        start, end = end, end + contents.size_of(tensor)
        listing[name] = {"dtype": SAFETENSORS_DTYPES[dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(listing, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
