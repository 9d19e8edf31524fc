"""`jbg deconvolve` on each of its files. A bad one is reported, and the rest still run."""

import sys
from functools import partial
from pathlib import Path

from jbg import _staging
from jbg.cli import faults, folders
from jbg.cli.jobs import Settings, job_of, plan


def run(files: list[Path], out: Path, settings: Settings, chunk_size: int | None, force: bool) -> None:
    planned = plan(files, out, settings)
    inputs = {path.resolve() for path in (*planned, settings.wavelet) if path}
    if out in planned.values():
        return _run_file(files[0], out, settings, chunk_size, inputs, force)
    failures = 0
    for path, folder in planned.items():
        try:
            if not force and folders.is_done(folder, settings._asdict(), folders.stamp(path, settings.wavelet)):
                print(f"{path}: already done, in {folder}")
            else:
                _run_file(path, folder, settings, chunk_size, inputs, force)
        except faults.KINDS as error:
            failures += 1
            print(faults.line_of(error if str(path) in str(error) else f"{path}: {error}"), file=sys.stderr)
    if failures:
        raise ValueError(f"{failures} of {len(planned)} files failed; run it again to do only those")
    return None


def _run_file(
    path: Path, folder: Path, settings: Settings, chunk_size: int | None, inputs: set[Path], force: bool
) -> None:
    job = job_of(path, folder, settings)
    outdated = partial(folders.outdated, folder, job.signal_name, inputs, force)
    outdated()

    from jbg.cli.deconvolve import write_results  # JAX loads only once the file has been understood.

    with _staging.scratch_near(folder) as scratch:
        lines = write_results(job, settings, chunk_size, scratch)
        # The summary comes last, since it says that the folder is done.
        results = sorted(filter(Path.is_file, scratch.iterdir()), key=lambda file: file.name == folders.SUMMARY)
        _staging.publish(results, folder, outdated)
    print("\n".join(lines), flush=True)
