"""The `jbg` command. JAX loads only once the arguments have been understood."""

import _thread
import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import jbg
from jbg.cli import faults
from jbg.limits import MOST_ORDER

_RESEND_SECONDS = 0.05

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The same seed gives the same result.")]
Traces = Annotated[
    str | None,
    Option(
        "--traces", "--columns", help="Which traces: names, numbers from 0 or ranges like 10:20, with commas between."
    ),
]
TimeColumn = Annotated[
    str | None,
    Option(metavar="NAME|none", help="The column or array that is the axis: its name, or its number from 0."),
]
TracesIn = Annotated[str | None, Option(metavar="rows|columns", help="Which way a table's or an array's traces run.")]
ArrayName = Annotated[str | None, Option(metavar="NAME", help="The array that holds the traces.")]
Header = Annotated[bool | None, Option("--header/--no-header", help="Whether a table's first row is names.")]
DayFirst = Annotated[bool | None, Option("--day-first/--month-first", help="How to read 03/04/2024.")]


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
            metavar="FILE...", help="Tables, NumPy, MATLAB, HDF5, WAV, ABF, SEG-Y, SU, SAC or miniSEED; or folders."
        ),
    ],
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="The folder for the results.")],
    wavelet_length: Annotated[int | None, Option(help="Estimate a wavelet of at most this many samples.")] = None,
    wavelet: Annotated[Path | None, Option(metavar="FILE", help="Use this wavelet, or one for each trace.")] = None,
    ricker: Annotated[float | None, Option(metavar="HZ", help="Use a Ricker wavelet with this peak frequency.")] = None,
    origin: Annotated[
        str | None,
        Option(
            metavar="TAP|onset", help="What an event's time marks: by default a given wavelet's tap 0, else the peak."
        ),
    ] = None,
    shared: Annotated[bool, Option("--shared", help="The traces of a file have one wavelet, rate and colour.")] = False,
    positive: Annotated[bool, Option("--positive", help="No event is negative.")] = False,
    min_distance: Annotated[int | None, Option(min=0, help="The least number of samples between two events.")] = None,
    window: Annotated[str | None, Option(metavar="START:STOP", help="Only these samples, counted from 0.")] = None,
    traces: Traces = None,
    sample_rate: Annotated[float | None, Option(metavar="HZ", help="It overrules the file's own.")] = None,
    time_column: TimeColumn = None,
    traces_in: TracesIn = None,
    array: ArrayName = None,
    header: Header = None,
    day_first: DayFirst = None,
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
    from jbg.cli.jobs import Settings, checked_origin
    from jbg.cli.running import run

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
        time_column,
        traces_in,
        array,
        header,
        day_first,
    )
    run(files, out, settings, chunk_size, force)


@app.command()
def mixture(
    file: Annotated[Path, Argument(metavar="FILE", help="Each column or trace is one sample of the mixture.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    traces: Traces = None,
    time_column: TimeColumn = None,
    traces_in: TracesIn = None,
    array: ArrayName = None,
    header: Header = None,
    day_first: DayFirst = None,
) -> None:
    """Estimate the rate and the variances of spikes in noise: MGML, corrected MGML and ML."""
    recording = jbg.io.read(
        file, time_column=time_column, traces_in=traces_in, array=array, header=header, day_first=day_first
    )

    from jbg.cli.mixture import run

    run(file, recording, traces, as_json)


class _Stopped(BaseException):
    """A signal asked the command to stop. On its way out this removes what was half written."""


def _stop(number: int, _: object) -> None:
    raise _Stopped(number)


def _resend(usual: Callable[[Any], Any], dropped: Any) -> None:
    """Python drops an exception that is raised in a collector's callback, and JAX has one. So it is sent again."""
    if isinstance(dropped.exc_value, _Stopped):
        threading.Timer(_RESEND_SECONDS, _thread.interrupt_main, dropped.exc_value.args).start()
    else:
        usual(dropped)


def main() -> None:
    atexit.register(gc.freeze)  # or Python takes a tenth of a short run to collect what the system frees anyway
    usual = sys.unraisablehook
    sys.unraisablehook = partial(_resend, usual)
    earlier = {number: signal.signal(number, _stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        app()
    except faults.KINDS as error:
        sys.exit(faults.line_of(error))
    except _Stopped as stopped:
        print("jbg: stopped", file=sys.stderr, flush=True)
        os._exit(128 + stopped.args[0])  # An ordinary exit would wait for the traces that are being computed.
    finally:
        sys.unraisablehook = usual
        for number, handler in earlier.items():
            signal.signal(number, handler)
