"""Reads the tensors of a checkpoint file: safetensors, or either format of `torch.save`. No code in a file is run.

Both torch formats hold a pickle in which each tensor is a call that refers to a storage by a persistent id. They differ
in where the bytes of a storage are: in an entry of a zip archive (torch 1.6 and later), or after the pickle.
"""

import mmap
import operator
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable
from io import BufferedReader, BytesIO
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from gazeadapt.errors import FileFormatError, LimitError
from gazeadapt.hub.pickles import MAX_NAME_LENGTH, PickledObject, PickleParser

MAX_NESTING, MAX_DIMENSIONS, MAX_COMPRESSION_RATIO = 3, 64, 100
PRE_ZIP_HEADER = [0x1950A86A20F9469CFC6C, 1001]  # magic number and version
DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
STORAGE_DTYPES = {
    **{f"{name}Storage": getattr(torch, name.lower()) for name in ("Double", "Float", "Half", "BFloat16", "Bool")},
    **{f"{name}Storage": getattr(torch, name.lower()) for name in ("Long", "Int", "Short")},
    **dict.fromkeys(("CharStorage", "QInt8Storage"), torch.int8),
    **dict.fromkeys(("ByteStorage", "UntypedStorage", "QUInt8Storage"), torch.uint8),
    "QInt32Storage": torch.int32,
    "ComplexFloatStorage": torch.cfloat,
    "ComplexDoubleStorage": torch.cdouble,
}
# A corrupt file puts values of any type where the format has a key, a size or a call.
PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError, EOFError, OSError)


def read_checkpoint(path: Path) -> Any:
    """Return the file's tensors on the CPU, in nested mappings with the scalars beside them. Objects are skipped."""
    if not path.is_file():
        raise FileNotFoundError(f"Checkpoint file {path} does not exist.")
    with path.open("rb") as file:
        try:
            if path.suffix.lower() == ".safetensors":
                return load_file(path)
            return _read_zip(file, path.stat().st_size) if file.read(2) == b"PK" else _read_pre_zip(file)
        except LimitError as error:
            raise LimitError(f"{path} is not read. {error}", "Save the state dict alone.", path=path) from error
        except (*PARSE_ERRORS, zipfile.BadZipFile, zlib.error, SafetensorError) as error:
            raise FileFormatError(
                f"{path} cannot be read as a checkpoint: it is truncated, corrupt, a Git LFS pointer, or in another "
                "format than torch's or safetensors.",
                "Copy it again, or save the weights with torch.save(model.state_dict(), path).",
                path=path,
            ) from error


def _read_zip(file: BufferedReader, file_size: int) -> Any:
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if sum(entry.file_size for entry in entries.values()) > MAX_COMPRESSION_RATIO * file_size:
            raise LimitError(f"It would decompress to over {MAX_COMPRESSION_RATIO} times its size.")

        def read_entry(name: str) -> bytes:
            entry: Any = entries[name]
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"unsupported compression of {name}")
            entry.CRC = entry.CRC or None  # torch can be set to write 0; zipfile verifies any other checksum
            with archive.open(entry) as content:
                return content.read(entry.file_size + 1)

        is_big_endian = "byteorder" in entries and read_entry("byteorder") == b"big"
        parser = PickleParser()
        root = parser.parse(BytesIO(read_entry("data.pkl")))
        return _TensorBuilder(parser, lambda key: read_entry(f"data/{key}"), is_big_endian).build_checkpoint(root)


def _read_pre_zip(file: BufferedReader) -> Any:
    parser = PickleParser()
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        if any(parser.parse(mapped) != expected for expected in PRE_ZIP_HEADER):
            raise ValueError("no torch header")
        _system_info, root, keys = (parser.parse(mapped) for _ in range(3))
        offset, file_size = mapped.tell(), len(mapped)
    storage_ids = [fields for fields in parser.persistent_ids if fields[0] == "storage"]
    dtypes = {fields[2][:MAX_NAME_LENGTH]: _get_dtype(fields[1]) for fields in storage_ids}
    extents = {}
    for key in keys:  # each storage is its element count, then its elements
        file.seek(offset)
        byte_count = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
        extents[key], offset = (offset + 8, byte_count), offset + 8 + byte_count
        if offset > file_size:
            raise ValueError(f"storage {key} ends at byte {offset} of {file_size}")

    def read_storage(key: str) -> bytes:
        file.seek(extents[key][0])
        return file.read(extents[key][1])

    return _TensorBuilder(parser, read_storage).build_checkpoint(root)


def _get_dtype(storage_class: PickledObject) -> torch.dtype:
    dtype: torch.dtype = STORAGE_DTYPES[storage_class.name.rpartition(".")[2]]  # in `torch` or `torch.cuda`
    return dtype


class _TensorBuilder:
    """Turns a parsed pickle into mappings of tensors, reading each storage once."""

    def __init__(self, parser: PickleParser, read_storage: Callable[[str], bytes], is_big_endian: bool = False):
        self.read_storage, self.is_big_endian = read_storage, is_big_endian
        self.storages: dict[str, Tensor] = {}
        self.remaining_work = parser.opcode_count + 100_000  # shared references can multiply the entries

    def build_checkpoint(self, root: Any) -> Any:
        if isinstance(root, list):  # as in torch.save((model.state_dict(), optimizer.state_dict()), path)
            items, root = root, PickledObject()
            root.update((f"[{index}]", item) for index, item in enumerate(items))
        return self._build_value(root, MAX_NESTING)

    def _count_work(self, amount: int) -> None:
        self.remaining_work -= amount
        if self.remaining_work < 0:
            raise LimitError("Its shared references expand to far more entries than it stores.")

    def _build_value(self, value: Any, depth: int) -> Any:
        if not isinstance(value, PickledObject):
            return None if isinstance(value, list) else value
        if not value or not depth:
            return self._build_tensor(value.name, value.args)
        self._count_work(len(value))
        mapping: Any = OrderedDict((key, self._build_value(item, depth - 1)) for key, item in value.items())
        match value.state:
            case {"_metadata": dict(layers)}:  # load_state_dict passes each layer's version to its hooks
                self._count_work(len(layers))
                mapping._metadata = {name: layer for name, layer in layers.items() if isinstance(layer, dict)}
        return mapping

    def _build_tensor(self, function: str, args: Any) -> Tensor | None:
        """Return the tensor that the call would rebuild, or None if it is any other call."""
        self._count_work(1)
        match function.removeprefix("torch._utils."), args:
            # The seventh argument marks a lazily negated or conjugated view, whose storage holds other values.
            case "_rebuild_tensor" | "_rebuild_tensor_v2", [storage, offset, size, stride, *_] if not any(args[6:7]):
                return self._build_view(storage, _get_dtype(storage[1]), offset, size, stride)
            case "_rebuild_tensor_v3", [storage, offset, size, stride, _, _, dtype]:
                return self._build_view(storage, DTYPES[dtype.name], offset, size, stride)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state" | "torch.nn.parameter.Parameter", [data, *_]:
                return self._build_tensor(data.name, data.args)
            case "_rebuild_device_tensor_from_cpu_tensor", [data, *_]:
                return self._build_tensor(data.name, data.args)
            case "torch._tensor._rebuild_from_type_v2" | "torch._tensor._rebuild_from_type", [inner, _, inner_args, _]:
                return self._build_tensor(inner.name, inner_args)
            case "_rebuild_sparse_tensor", [PickledObject(args=["torch.sparse_coo"]), [indices, values, size, *_]]:
                parts: Any = [self._build_tensor(part.name, part.args) for part in (indices, values)]
                self._count_work(parts[0].numel() // 1000)
                size = size.args[0] if isinstance(size, PickledObject) else size
                return torch.sparse_coo_tensor(parts[0], parts[1], size, check_invariants=True)
        return None

    def _load_storage(self, key: str, dtype: torch.dtype) -> Tensor:
        content = bytearray(self.read_storage(key))
        storage = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
        if self.is_big_endian:
            storage.untyped_storage().byteswap(dtype)
        return storage

    def _build_view(self, storage_id: Any, dtype: torch.dtype, offset: Any, size: Any, stride: Any) -> Tensor:
        _, storage_class, key, _device, element_count, *view = storage_id[:6]
        if key not in self.storages:
            self.storages[key] = self._load_storage(key, dtype)
        storage, byte_count = self.storages[key], operator.index(element_count) * _get_dtype(storage_class).itemsize
        if storage.nbytes != byte_count or (storage.dtype != dtype and byte_count):
            raise ValueError(f"storage {key} does not hold the declared number of {dtype} elements")
        offset += view[0][1] if view and view[0] else 0  # torch 0.4 and earlier have views of storages
        if len(size) > MAX_DIMENSIONS or not all(0 <= value < 2**63 for value in (offset, *size, *stride)):
            raise ValueError(f"a tensor in storage {key} has an invalid size, stride or offset")
        last_index = offset + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
        if 0 not in size and last_index >= len(storage):
            raise ValueError(f"a tensor ends at element {last_index}, outside storage {key}")
        return storage.to(dtype).as_strided(size, stride, offset)
