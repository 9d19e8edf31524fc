"""Files of arrays: NPY, NPZ, MATLAB and HDF5. Nothing is ever unpickled."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jbg import extras
from jbg.io import named
from jbg.io.recording import Layout, Recording, Result, numbered
from jbg.limits import MOST_INFLATION

_MAT_HEADER, _MAT_COMPRESSED = 128, 15
_MAT_NUMBERS = ("double", "single", "int", "uint", "logical")


def read_npy(path: Path, layout: Layout) -> Recording:
    """Samples are on the last axis, once axes of length 1 are dropped."""
    array = np.lib.format.open_memmap(path, mode="r")
    traces = named.Traces("the array", array, in_columns=layout.traces_in == "columns")

    def save(path: Path, result: Result) -> None:
        np.save(path, traces.shaped(result.signal))

    return Recording(numbered(traces.count), traces.length, traces.load, save, gather=traces.gather)


def read_npz(path: Path, layout: Layout) -> Recording:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not an NPZ archive, or it is cut short")
    with np.load(path, allow_pickle=False) as archive:
        _check_inflation(sum(member.file_size for member in archive.zip.infolist()), path)
        return named.recording_of(dict(archive.items()), layout, write_npz, usually=None)


def write_npz(path: Path, arrays: dict[str, Any]) -> None:
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would take a name like "file" for its own argument
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def read_mat(path: Path, layout: Layout) -> Recording:
    """A struct's fields are named with dots. The signal is written in version 5's form, whatever the input's."""
    matlab = extras.require("scipy.io.matlab", "reading MATLAB files")

    def write(path: Path, arrays: dict[str, Any]) -> None:
        nested: dict[str, Any] = {}
        for name, array in arrays.items():
            *structs, field = name.split(".")
            parent = nested
            for part in structs:
                parent = parent.setdefault(part, {})
            parent[field] = array
        matlab.savemat(path, nested, long_field_names=True, oned_as="column")

    with path.open("rb") as file:
        version = matlab.matfile_version(file)[0]
    if version == 2:  # 7.3 is HDF5, with each array's axes reversed.
        arrays = {name.replace("/", "."): array.T for name, array in _datasets(path, matlab=True).items()}
    else:
        _check_inflation(sum(_inflated_sizes(path)) if version else 0, path)
        arrays = dict(_fields("", matlab.loadmat(path, simplify_cells=True)))
    return named.recording_of(arrays, layout, write, usually="columns")


def read_hdf5(path: Path, layout: Layout) -> Recording:
    h5py = extras.require("h5py", "reading HDF5")

    def write(path: Path, arrays: dict[str, Any]) -> None:
        with h5py.File(path, "w") as file:
            file.update(arrays)

    return named.recording_of(_datasets(path, matlab=False), layout, write, usually="rows")


def _datasets(path: Path, matlab: bool) -> dict[str, np.ndarray]:
    """Numeric datasets by their paths, and numeric attributes as scalars beside them."""
    h5py = extras.require("h5py", "reading HDF5")
    with h5py.File(path, "r") as file:
        nodes = {"": file}
        file.visititems(nodes.__setitem__)
        numeric = {
            name: node
            for name, node in nodes.items()
            if isinstance(node, h5py.Dataset)
            and node.shape is not None
            and (node.dtype.kind in "biuf" or node.dtype.names)
            and not (matlab and (name[0] == "#" or not _text(node.attrs.get("MATLAB_class")).startswith(_MAT_NUMBERS)))
        }
        _check_inflation(sum(node.nbytes for node in numeric.values()), path)
        arrays = {}
        for name, node in numeric.items():
            unit = _text(node.attrs.get("units", node.attrs.get("unit")))
            arrays[f"{name} ({unit})" if unit and named.is_time(name) else name] = np.asarray(node[()])
        for name, node in nodes.items() if not matlab else ():
            scalars = {key: value for key, value in node.attrs.items() if isinstance(value, np.number)}
            arrays |= {f"{name}/@{key}": np.asarray(value) for key, value in scalars.items()}
    return arrays


def _text(attribute: Any) -> str:
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute or "")


def _fields(prefix: str, values: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _fields(f"{prefix}{name}.", value)
        elif isinstance(value, list) or getattr(value, "dtype", None) == np.dtype(object):
            yield from _fields(
                f"{prefix}{name}.",
                {f"item{i}": item for i, item in enumerate(np.ravel(value) if hasattr(value, "dtype") else value)},
            )
        elif not name.startswith("__") and isinstance(value, np.ndarray | int | float):
            yield prefix + name, np.asarray(value)


def _inflated_sizes(path: Path) -> Iterator[int]:
    """Of a version 5 file's variables. SciPy would find them out only by unpacking each."""
    with path.open("rb") as file:
        tag = "<II" if file.read(_MAT_HEADER).endswith(b"IM") else ">II"
        while len(start := file.read(8)) == 8:
            kind, size = struct.unpack(tag, start)
            end = file.tell() + size
            if kind == _MAT_COMPRESSED:
                size = struct.unpack(tag, zlib.decompressobj().decompress(file.read(min(size, 4096)), 8))[1]
            yield size
            file.seek(end)


def _check_inflation(size: int, path: Path) -> None:
    if size - path.stat().st_size > MOST_INFLATION:
        raise ValueError(
            f"it unpacks to {size / 1e6:,.0f} MB, which is more than {MOST_INFLATION / 1e6:,.0f} MB past its own size; "
            "save the traces as NPY, which is streamed"
        )
