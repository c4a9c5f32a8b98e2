"""Reads the stock files that a manifest lists, and notices when someone else has rewritten one."""

from collections.abc import Callable, Hashable
from contextlib import closing

import torch

from sharded_ckpt.formats.base import Extent
from sharded_ckpt.formats.foreign.addresses import Raw
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.blocks import BlockReader
from sharded_ckpt.formats.native.file_names import part_name
from sharded_ckpt.planning.boxes import Box, span
from sharded_ckpt.state.stored import StoredTensor
from sharded_ckpt.storage.base import Folder

# A mark that differs in fewer bytes is damaged, and not another save's.
_OTHER_MARK_BYTES = 4


class CheckedStockFile(BlockReader):
    def __init__(
        self, folder: Folder, name: str, record: manifest.StockRecord, tensors: Callable[[], list[StoredTensor]]
    ) -> None:
        """`tensors` are asked for only to say which a bad block holds."""
        super().__init__(folder.open(name), folder / name, record.size, record.block_size, record.checksums)
        self._name, self._tensors = name, tensors

    def locate(self, address: Hashable, box: Box, dtype: torch.dtype) -> Extent:
        assert isinstance(address, Raw)
        if box.volume and address.offset + span(box.size, address.strides) * dtype.itemsize > self.covered:
            raise manifest.damaged(self.where, "its manifest places a tensor outside it")
        return Extent(address.offset, address.strides)

    def _tensors_between(self, start: int, stop: int) -> list[str]:
        def is_held(tensor: StoredTensor, piece: int) -> bool:
            raw = tensor.address(piece)
            if tensor.files[piece] != self._name or not isinstance(raw, Raw):
                return False
            return (
                raw.offset < stop
                and start < raw.offset + span(tensor.boxes[piece].size, raw.strides) * tensor.dtype.itemsize
            )

        return list({each.name: None for each in self._tensors() for n in range(len(each.boxes)) if is_held(each, n)})


def was_rewritten(folder: Folder, name: str, record: manifest.StockRecord, save_id: str) -> bool:
    """Whether the file is there, and is not the one that the save wrote. A flipped bit does not make it another."""
    if (size := folder.size(name)) != record.size:
        return size is not None
    mark = bytearray(len(save_id))
    with closing(folder.open(name)) as reader:
        reader.read_into(memoryview(mark), record.mark_start)
    return sum(map(int.__ne__, mark, save_id.encode())) >= _OTHER_MARK_BYTES


def waiting_parts(folder: Folder, save_id: str) -> frozenset[str]:
    return frozenset(name for name in folder.files() if name.startswith(part_name(save_id, 0)[:-1]))
