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

_ESTIMATORS: dict[str, Any] = {"mgml": mixture.mgml, "corrected_mgml": mixture.corrected_mgml, "ml": mixture.ml}


def run(file: Path, traces: str | None, as_json: bool) -> None:
    recording = io.read(file)
    rows = chosen_rows(recording, traces)
    runtime.start()
    columns = [_column(recording.names[row], recording.load(np.array([row]))[0]) for row in rows]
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


def _column(name: str, values: np.ndarray) -> dict[str, Any]:
    """Empty cells are left out: the order of a mixture's samples does not matter."""
    z = values[~np.isnan(values)]
    column: dict[str, Any] = {"name": name, "samples": len(z)}
    for label, estimator in _ESTIMATORS.items():
        found: Any = jax.device_get(estimator(z if len(z) else values))
        column[label] = _numbers(found.params._asdict() | {"threshold": found.threshold}) | {
            "status": Status(found.status).name
        }
        if isinstance(found, mixture.MLEstimate):
            column[label]["standard_errors"] = _numbers(found.standard_errors._asdict())
    return column


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {name: float(value) if math.isfinite(value) else None for name, value in values.items()}
