"""The zip file of `torch.save`, written front to back. torch's own writer needs every tensor in memory."""

import functools
import io
import math
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import IO, Any, cast

import torch

from sharded_ckpt.formats.stock_file import (
    BytesOf,
    Converted,
    Output,
    StockFile,
    Stretch,
    stretches_of,
    write_stretches,
)
from sharded_ckpt.planning.boxes import row_major_strides
from sharded_ckpt.state.stored import StoredTensor

_ALIGNMENT = 64  # of each record's data, so that `torch.load(mmap=True)` can use it in place
_PADDING = struct.Struct("<2sH")
_ZIP64_FROM_BYTES, _ZIP64_EXTRA_BYTES = 2**30, 20

DtypeOf = Callable[[Any], torch.dtype]


class TorchFile(StockFile):
    """Pickled as torch does it. Stored and converted tensors stand for CPU tensors, and with `on_cpu` all do."""

    def __init__(
        self,
        name: str,
        content: Any,
        mark: bytes = b"",
        dtype_of: DtypeOf = attrgetter("dtype"),
        *,
        on_cpu: bool = False,
    ) -> None:
        data = io.BytesIO()
        pickler = _StoragePickler(data, dtype_of, on_cpu)
        pickler.dump(content)
        self.name, self.pickle, self._mark = name, data.getvalue(), mark
        self._storages = list(pickler.storages.values())
        self.stretches = [each for storage in self._storages for each in storage.stretches]

    def fill(self, output: Output, bytes_of: BytesOf) -> None:
        with open_archive(output) as archive:
            self.write_records(archive, bytes_of)
            archive.comment = self._mark
        self.mark_start = output.tell() - len(self._mark)

    def write_records(self, archive: zipfile.ZipFile, bytes_of: BytesOf) -> None:
        for name, data in {"data.pkl": self.pickle, "byteorder": sys.byteorder.encode(), "version": b"3\n"}.items():
            add_bytes(archive, name, data)
        for storage in self._storages:
            add_stretches(archive, f"data/{storage.key}", storage.size, storage.stretches, bytes_of)


def open_archive(output: Output) -> zipfile.ZipFile:
    return zipfile.ZipFile(cast(IO[bytes], output), "w")


def add_bytes(archive: zipfile.ZipFile, name: str, data: bytes) -> int:
    """Returns where the data starts."""
    record, start = _open_record(archive, name, len(data))
    with record:
        record.write(data)
    return start


def add_stretches(
    archive: zipfile.ZipFile, name: str, size: int, stretches: Sequence[Stretch], bytes_of: BytesOf
) -> None:
    record, start = _open_record(archive, name, size)
    with record:
        write_stretches(stretches, start, record.write, bytes_of)


def _open_record(archive: zipfile.ZipFile, name: str, size: int) -> tuple[IO[bytes], int]:
    assert archive.fp is not None
    info, is_large = zipfile.ZipInfo(f"archive/{name}"), size >= _ZIP64_FROM_BYTES
    header = zipfile.sizeFileHeader + len(info.filename) + _PADDING.size + _ZIP64_EXTRA_BYTES * is_large  # type: ignore[attr-defined]
    padding = -(archive.fp.tell() + header) % _ALIGNMENT
    info.extra = _PADDING.pack(b"FB", padding) + bytes(padding)
    record = archive.open(info, "w", force_zip64=is_large)
    info.extra = b""  # the directory needs no padding
    return record, archive.fp.tell()


class _Storage:
    def __init__(self, key: int, dtype: torch.dtype, size: int, device: str, stretches: list[Stretch]) -> None:
        self.key, self.dtype, self.size, self.device, self.stretches = str(key), dtype, size, device, stretches


class _StoragePickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], dtype_of: DtypeOf, on_cpu: bool) -> None:
        super().__init__(file, torch.serialization.DEFAULT_PROTOCOL)
        self.storages: dict[object, _Storage] = {}
        self._dtype_of, self._on_cpu = dtype_of, on_cpu
        self._viewers: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and _views_its_storage_plainly(value):
            self._viewers[value.untyped_storage()._cdata, value.dtype] = value
        if type(value) not in (StoredTensor, Converted):
            return NotImplemented
        dtype, shape = self._dtype_of(value), tuple(value.shape)
        is_typed = _storage_class(dtype) is not torch.UntypedStorage
        size, stretches = math.prod(shape) * dtype.itemsize, stretches_of(value, dtype)
        storage = _Storage(len(self.storages), dtype if is_typed else torch.uint8, size, "cpu", stretches)
        self.storages[id(storage)] = storage
        trains = getattr(value, "requires_grad", False)
        arguments = storage, 0, shape, row_major_strides(shape), trains, _no_hooks()
        tensor = (
            (torch._utils._rebuild_tensor_v2, arguments)
            if is_typed
            else (torch._utils._rebuild_tensor_v3, (*arguments, dtype))
        )
        if getattr(value, "is_parameter", False):
            return torch._utils._rebuild_parameter, (_Reduced(tensor), trains, _no_hooks())
        return tensor

    def persistent_id(self, value: Any) -> Any:
        if type(value) is _Storage:
            storage, kind = value, _storage_class(value.dtype)
        elif isinstance(value, torch.TypedStorage):
            storage, kind = self._live(value._untyped_storage, value.dtype), _storage_class(value.dtype)
        elif isinstance(value, torch.UntypedStorage):
            storage, kind = self._live(value, torch.uint8), torch.UntypedStorage
        else:
            return None
        return "storage", kind, storage.key, storage.device, storage.size // storage.dtype.itemsize

    def _live(self, memory: torch.UntypedStorage, dtype: torch.dtype) -> _Storage:
        """torch refuses views of one storage with several dtypes. Here each dtype gets a copy."""
        if (key := (memory._cdata, dtype)) not in self.storages:
            count, odd_bytes = divmod(memory.nbytes(), dtype.itemsize)
            if key in self._viewers and not odd_bytes:  # every device can make a view, and not every one has `set_`
                data = self._viewers[key].detach().as_strided((count,), (1,), 0)
            else:
                is_typed = dtype.is_floating_point and not odd_bytes  # so that its NaNs are counted
                data = torch.empty(0, dtype=dtype if is_typed else torch.uint8, device=memory.device).set_(memory)
            stretches = stretches_of(data, data.dtype)
            for each in stretches:
                each.is_storage = True
            device = "cpu" if self._on_cpu else torch.serialization.location_tag(memory)
            self.storages[key] = _Storage(len(self.storages), dtype, memory.nbytes(), device, stretches)
        return self.storages[key]


class _Reduced:
    """Pickles as the call that it is given."""

    def __init__(self, call: tuple[Any, ...]) -> None:
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


@functools.cache
def _storage_class(dtype: torch.dtype) -> type:
    """Newer dtypes have no class of their own."""
    name = torch.storage._dtype_to_storage_type_map().get(dtype)
    return cast(type, getattr(torch, name) if name else torch.UntypedStorage)


def _views_its_storage_plainly(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and torch._C._has_storage(tensor) and not (tensor.is_conj() or tensor.is_neg())


def _no_hooks() -> OrderedDict[int, Any]:
    return OrderedDict()
