"""A study's record, and its checkpoint: one NPZ file of plain arrays, with the record as JSON inside."""

import hashlib
import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jbg
from jbg._staging import replace, scratch_near
from jbg.study.settings import Cell, text_of

FORMAT = 2
_CELL_NAME = re.compile("[0-9a-f]+")


class Stored(NamedTuple):
    """What a checkpoint holds. `arrays` are named by their paths in the result, such as "params.rate"."""

    record: dict[str, Any]
    arrays: dict[str, np.ndarray]


def record_of(key_data: np.ndarray, labels: dict[str, Any]) -> dict[str, Any]:
    """What it takes to run a study again, as JSON would give it back."""
    return {
        "format": FORMAT,
        "key": key_data.tolist(),
        "settings": labels,
        "precision": jax.dtypes.canonicalize_dtype(float).name,
        "versions": {"jbg": jbg.__version__, "jax": jax.__version__, "numpy": np.__version__},
        "device": {"kind": jax.devices()[0].device_kind, "count": jax.device_count(), "processes": jax.process_count()},
    }


def file_of(checkpoint: str | Path) -> Path:
    path = Path(checkpoint)
    return path / "study.npz" if path.is_dir() else path


def files_of(folder: Path, cells: list[Cell]) -> list[Path]:
    """Each cell's checkpoint in a sweep's folder: the one that has its settings, or else a new one."""
    if folder.is_file():
        raise ValueError(f"a sweep's checkpoint is a folder, but {folder} is a file")
    files = (file for file in sorted(folder.glob("*.npz")) if _CELL_NAME.fullmatch(file.stem))
    stored = {text_of(_read(file, with_arrays=False).record["settings"]): file for file in files}
    texts = [text_of(cell.labels) for cell in cells]
    return [stored.get(text, folder / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.npz") for text in texts]


def load(checkpoint: str | Path) -> Stored:
    """Read the checkpoint at this path, finished or not. `record["done"]` counts the replicates in it."""
    return _read(file_of(checkpoint), with_arrays=True)


def _read(path: Path, with_arrays: bool) -> Stored:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            record = json.loads(archive["record"].item())
            if record["format"] <= FORMAT:
                names = record["arrays"] if with_arrays else ()
                return Stored(record, {name: archive[f"arr_{i}"] for i, name in enumerate(names)})
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"checkpoint {path} is damaged, or is not a study's") from error
    raise ValueError(f"checkpoint {path} has format {record['format']}, which needs a newer jbg")


def save(path: Path, record: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    with scratch_near(path.parent) as scratch:
        with (scratch / path.name).open("wb") as file:
            np.savez(file, *arrays.values(), record=json.dumps(record | {"arrays": list(arrays)}))
        replace(scratch / path.name, path)


def require_same(path: Path, stored: dict[str, Any], wanted: dict[str, Any], replays: Callable[[], bool]) -> None:
    """Refuse to continue another study.

    Other versions or devices compile the same function differently. Then it is enough that it `replays`.
    """
    old, new = stored["settings"], wanted["settings"]
    pairs = {name: (stored[name], wanted[name]) for name in ("key", "precision", "kind")}
    pairs |= {f"setting {name!r}": (old.get(name), new.get(name)) for name in sorted({*old, *new})}
    pairs["truth"] = stored["truth"], wanted["truth"]
    for name, (was, now) in pairs.items():
        if json.dumps(was) != json.dumps(now):
            raise ValueError(f"checkpoint {path} has another {name}: {was!r}, not {now!r}")
    made = (stored["versions"], stored["device"]["kind"])
    moved = made != (wanted["versions"], wanted["device"]["kind"])
    same = all(stored[name] == wanted[name] for name in ("function", "format"))
    if not same and not (moved and replays()):
        context = f"; it was made with {made}" if moved else ""
        raise ValueError(f"checkpoint {path} has another function, or another setting inside it{context}")
