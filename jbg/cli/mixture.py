"""`jbg mixture`: three estimators side by side, for each column."""

import json
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from jbg import io, mixture
from jbg.cli import runtime
from jbg.cli.jobs import chosen_rows
from jbg.status import Status

_SAMPLES_A_CHUNK = 1 << 23
_ESTIMATORS: dict[str, Any] = {"mgml": mixture.mgml, "corrected_mgml": mixture.corrected_mgml, "ml": mixture.ml}


def run(file: Path, recording: io.Recording, traces: str | None, as_json: bool) -> None:
    rows = chosen_rows(recording, traces)
    runtime.start(deconvolves=False, samples=len(rows) * recording.length)
    size = max(_SAMPLES_A_CHUNK // recording.length, 1)
    estimates = [
        found for part in np.split(rows, range(size, len(rows), size)) for found in _estimates(recording.load(part))
    ]
    columns = [{"name": recording.names[row], **found} for row, found in zip(rows, estimates, strict=True)]
    if as_json:
        print(json.dumps({"file": str(file), "columns": columns}, indent=2))
        return
    table = Table(
        *(Column(name, overflow="fold") for name in ("column", "estimator", *mixture.Params._fields, "status")),
        box=None,
    )
    for column in columns:
        for name in _ESTIMATORS:
            found = column[name]
            numbers = ["-" if found[field] is None else f"{found[field]:.4g}" for field in mixture.Params._fields]
            table.add_row(Text(column["name"]), name, *numbers, found["status"])
    Console().print(table)


def _estimates(columns: np.ndarray) -> list[dict[str, Any]]:
    """Empty cells are left out, since a mixture's samples have no order. Columns of one length make a batch."""
    counts = np.sum(~np.isnan(columns), 1)
    estimates: list[dict[str, Any]] = [{"samples": int(count)} for count in counts]
    for count in np.unique(counts):
        places = np.flatnonzero(counts == count)
        z = columns[places]
        z = z[~np.isnan(z)].reshape(len(z), count) if count else z
        for label, estimator in _ESTIMATORS.items():
            found = jax.device_get(estimator(z))
            for row, place in enumerate(places):
                estimates[place][label] = _fields(found, row)
    return estimates


def _fields(found: Any, row: int) -> dict[str, Any]:
    def numbers(values: dict[str, np.ndarray]) -> dict[str, Any]:
        return {name: float(value[row]) if math.isfinite(value[row]) else None for name, value in values.items()}

    fields = numbers(found.params._asdict() | {"threshold": found.threshold})
    fields["status"] = Status(found.status[row]).name
    if isinstance(found, mixture.MLEstimate | mixture.Corrected):
        fields["standard_errors"] = numbers(found.standard_errors._asdict())
    return fields
