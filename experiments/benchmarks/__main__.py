"""Time jbg beside its peers. Each size and precision runs in a fresh process, so that its peak memory is its own.

`ratio` is a method's time over that of jbg's batched call in the same process, and `cpu_ratio` the same
in CPU time, which is fair to a peer that uses one core. `error` is the relative distance from jbg's answer,
or, for samplers and deconvolution, the share of the truth that the answer misses.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pandas as pd

from experiments.benchmarks.jobs import JOBS
from experiments.benchmarks.scaling import MEASURES
from experiments.benchmarks.worker import one_run


def main() -> None:
    names = [*JOBS, *MEASURES]
    parser = argparse.ArgumentParser("python -m experiments.benchmarks", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=names, help=f"any of: {', '.join(names)}")
    parser.add_argument("--dtype", nargs="+", choices=["float32", "float64"], default=["float32", "float64"])
    parser.add_argument("--headline", action="store_true", help="only each job's first size")
    parser.add_argument("--batched", action="store_true", help="only the batched call, and not the other interfaces")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks.csv"))
    options, rows = parser.parse_args(), []
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name in options.jobs:
        sizes = (JOBS | MEASURES)[name][1]
        for size in sizes[: 1 if options.headline else None]:
            for dtype in ["float64"] if name == "first_results" else options.dtype:  # the command has only one
                interfaces = size in (sizes[0], sizes[-1]) and not options.batched
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    new = process.submit(one_run, name, size, dtype, interfaces).result()
                print(
                    pd.DataFrame(new).to_string(index=False, header=not rows, na_rep="", float_format="{:.3g}".format),
                    flush=True,
                )
                rows += new
                pd.DataFrame(rows).to_csv(options.out, index=False, float_format="%.3g")


if __name__ == "__main__":
    main()
