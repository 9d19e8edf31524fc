"""The `jbg` command. JAX loads only once the arguments have been understood."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import jbg
from jbg.limits import MOST_ORDER

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The same seed gives the same result.")]
Traces = Annotated[
    str | None,
    Option(
        "--traces", "--columns", help="Which traces: names, numbers from 0 or ranges like 10:20, with commas between."
    ),
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"jbg {jbg.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find rare spikes behind a wavelet, in noise."""


@app.command()
def demo(traces: Annotated[int, Option(min=1, help="How many traces to simulate.")] = 100, seed: Seed = 0) -> None:
    """Deconvolve simulated traces blind, and print the scores beside the paper's."""
    from jbg.cli.demo import run

    run(traces, seed)


@app.command()
def deconvolve(
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE...", help="CSV, TSV, TXT, NPY, NPZ, WAV, SEG-Y, SU, SAC or miniSEED; or folders of them."
        ),
    ],
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="The folder for the results.")],
    wavelet_length: Annotated[int | None, Option(help="Estimate a wavelet of at most this many samples.")] = None,
    wavelet: Annotated[Path | None, Option(metavar="FILE", help="Use this wavelet, or one for each trace.")] = None,
    ricker: Annotated[float | None, Option(metavar="HZ", help="Use a Ricker wavelet with this peak frequency.")] = None,
    origin: Annotated[
        str | None,
        Option(metavar="TAP|onset", help="What an event's time marks: by default tap 0 for --wavelet, else the peak."),
    ] = None,
    shared: Annotated[bool, Option("--shared", help="The traces of a file have one wavelet, rate and colour.")] = False,
    positive: Annotated[bool, Option("--positive", help="No event is negative.")] = False,
    min_distance: Annotated[int | None, Option(min=0, help="The least number of samples between two events.")] = None,
    window: Annotated[str | None, Option(metavar="START:STOP", help="Only these samples, counted from 0.")] = None,
    traces: Traces = None,
    sample_rate: Annotated[float | None, Option(metavar="HZ", help="For a file that does not say its own.")] = None,
    min_probability: Annotated[float, Option(min=0, max=1, help="List the events more probable than this.")] = 0.5,
    effort: Annotated[float, Option(help="More takes longer and is more reliable.")] = 1.0,
    noise_var: Annotated[float | None, Option(help="The variance of the noise's innovations, if known.")] = None,
    noise_order: Annotated[
        int | None, Option(min=0, max=MOST_ORDER, help="The noise's order, if known: 0 is white.")
    ] = None,
    seed: Seed = 0,
    chunk_size: Annotated[
        int | None, Option(min=1, help="Traces in memory at a time. It does not change the result.")
    ] = None,
    force: Annotated[bool, Option("--force", "--overwrite", help="Replace earlier results.")] = False,
) -> None:
    """Find the events in each trace of a file."""
    from jbg.cli.jobs import Settings, checked_origin, plan

    settings = Settings(
        wavelet_length,
        wavelet,
        ricker,
        checked_origin(origin),
        shared,
        positive,
        min_distance,
        window,
        traces,
        sample_rate,
        min_probability,
        effort,
        noise_var,
        noise_order,
        seed,
    )
    jobs = plan(files, out, settings, force)

    from jbg.cli.deconvolve import run

    run(jobs, settings, chunk_size)


@app.command()
def mixture(
    file: Annotated[Path, Argument(metavar="FILE", help="Each column or trace is one sample of the mixture.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    traces: Traces = None,
) -> None:
    """Estimate the rate and the variances of spikes in noise: MGML, corrected MGML and ML."""
    from jbg.cli.mixture import run

    run(file, traces, as_json)


def main() -> None:
    try:
        app()
    except (ValueError, OSError, ImportError, MemoryError) as error:
        sys.exit("jbg: " + " ".join((str(error) or type(error).__name__).split()))
