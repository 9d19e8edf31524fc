"""A file's folder of results: whether it may be written, whether it is done, and what it holds."""

import json
from pathlib import Path
from typing import Any

FORMAT = 2
SUMMARY = "summary.json"
_OUTPUTS = (SUMMARY, "events.csv", "traces.csv", "wavelet.csv", "figure.png")


def signal_name(path: Path, suffix: str | None = None) -> str:
    return "signal" + (suffix or path.suffix.lower())


def stamp(*paths: Path | None) -> list[list[int]]:
    """What changes when an input does."""
    return [[path.stat().st_size, path.stat().st_mtime_ns] for path in paths if path]


def is_done(folder: Path, settings: dict[str, Any], inputs: list[list[int]]) -> bool:
    """Whether the folder has the results of these inputs and settings. Format 1 did not stamp them, so it never has."""
    summary = _summary(folder)
    given, stored = (
        {name: value for name, value in some.items() if value is not None}
        for some in (json.loads(json.dumps(settings, default=str)), summary.get("settings", {}))
    )
    return given == stored and summary.get("inputs") == inputs


def outdated(folder: Path, signal: str, inputs: set[Path], force: bool) -> list[Path]:
    """The earlier results that new ones would replace, the summary first. It is an error if they may not."""
    if blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise ValueError(f"{blocker} is a file, so the results cannot go in {folder}")
    summary = _summary(folder)
    earlier_signal = Path(summary.get("signal") or signal_name(Path(summary.get("input", signal)))).name
    targets = [folder / name for name in dict.fromkeys((*_OUTPUTS, signal, earlier_signal))]
    for target in targets:
        if target.resolve() in inputs:
            raise ValueError(f"the results would replace the input {target}; choose another folder")
        if target.is_dir() or (target.exists() and not force):
            raise ValueError(f"{target} exists; choose another folder, or pass --force to replace it")
    return [target for target in targets if target.exists()]


def _summary(folder: Path) -> dict[str, Any]:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except OSError, ValueError:
        return {}
    return summary if isinstance(summary, dict) and "format" in summary else {}
