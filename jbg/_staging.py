"""Writing files so that a crash or a fault leaves the old ones, or the new ones, and never a mixture."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def scratch_near(folder: Path) -> Iterator[Path]:
    """A temporary folder on the same disk. `tempfile`'s is private, and on Windows its files would stay so."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.is_dir())
    scratch = nearest / f".jbg-{uuid.uuid4().hex}"
    try:
        scratch.mkdir()
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def replace(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("r+b") as file:
        os.fsync(file.fileno())
    source.replace(target)


def publish(files: Iterable[Path], folder: Path, outdated: Callable[[], Iterable[Path]]) -> None:
    """Move the files into the folder in turn, in place of the `outdated` ones: all, or none.

    That function may refuse. It is called while no other process can publish there.
    """
    folder.mkdir(parents=True, exist_ok=True)
    aside = folder / ".jbg-replacing"
    try:
        aside.mkdir()
    except FileExistsError:
        raise ValueError(f"another run is writing to {folder}; if none is, {aside} holds what one left") from None
    with ExitStack() as undo:
        undo.callback(aside.rmdir)
        for old in outdated():
            old.replace(aside / old.name)
            undo.callback((aside / old.name).replace, old)
        for new in files:
            replace(new, folder / new.name)
            undo.callback((folder / new.name).unlink)
        undo.pop_all()
    shutil.rmtree(aside)
