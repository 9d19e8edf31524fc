"""Writing a file so that a crash leaves the old one, or the new one, and never a part."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` if the block ends well. Its subfolders are dropped."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.is_dir())
    with tempfile.TemporaryDirectory(prefix=".jbg-", dir=nearest) as scratch:
        yield Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for path in sorted(path for path in Path(scratch).iterdir() if path.is_file()):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
            path.replace(folder / path.name)
