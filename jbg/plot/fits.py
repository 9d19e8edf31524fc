"""Pictures of a fit. Each function draws on a Matplotlib axis, or on a new one, and returns it."""

from collections import Counter
from typing import Any

import jax
import numpy as np

from jbg import extras
from jbg.deconvolution import Fit, events
from jbg.io import axes as file_axes
from jbg.status import Status

_UP, _DOWN = "#c0392b", "#1f5fa8"
_UNITS = {"h": 3600.0, "min": 60.0, "s": 1.0, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9, "ps": 1e-12, "fs": 1e-15}
_LEAST_SPAN = 5  # of the unit that an axis is shown in
_MOST_PIXELS = 450  # down a section


def trace(traces: Any, fit: Fit, index: int = 0, ax: Any = None, times: Any = None) -> Any:
    """One trace, with its fit, its baseline and its events.

    A marker points the way of its event's sign, and its area follows the size. It is paler the less probable it is.

    Args:
        traces, fit: What `deconvolve` was given, (..., n), and what it gave.
        index: The trace, counted in C order.
        ax: A Matplotlib axis; by default a new one. It is returned.
        times: (n,). Each sample's place on the axis; by default its number.
    """
    ax, times = _axis(ax), _times(fit, times)
    data = _row(traces, index)
    seen = np.where(np.isnan(data), np.nan, 1)
    ax.plot(times, data, color="0.65", linewidth=0.8, label="data")
    ax.plot(times, seen * _row(fit.fitted, index), color="k", linewidth=0.6, label="fit")
    ax.plot(times, seen * _row(fit.baseline, index), color="C2", linewidth=0.9, label="baseline")
    table = _events_of(fit, index)
    _marks(ax, table, _at(times, table["time"]), np.full(len(table["time"]), 0.95), 45, ax.get_xaxis_transform())
    ax.margins(y=0.12)
    ax.set(xlim=_span(times), ylabel="trace")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False, borderaxespad=0, fontsize="small")
    return ax


def amplitudes(fit: Fit, index: int = 0, ax: Any = None, times: Any = None) -> Any:
    """One trace's events as stems over its signal, with bars of two deviations in time and in amplitude.

    The arguments are as for `trace`.
    """
    ax, times = _axis(ax), _times(fit, times)
    table = _events_of(fit, index)
    at, early, late = (_at(times, table["time"] + side * 2 * table["time_std"]) for side in (0, -1, 1))
    heights = table["amplitude"]
    ax.plot(times, _row(fit.signal, index), color="0.75", linewidth=0.6)
    ax.vlines(at, 0, heights, np.where(heights > 0, _UP, _DOWN).tolist(), linewidth=0.6)
    ax.errorbar(at, heights, 2 * table["amplitude_std"], np.abs(late - early) / 2, "none", ecolor="k", elinewidth=0.7)
    _marks(ax, table, at, heights, 45, ax.transData)
    ax.margins(y=0.12)
    ax.set(xlim=_span(times), ylabel="amplitude")
    return ax


def wavelet(fit: Fit, index: int = 0, ax: Any = None) -> Any:
    """One trace's wavelet, against samples from its origin. The arguments are as for `trace`."""
    ax, taps = _axis(ax), _row(fit.wavelet, index)
    ax.axhline(0, color="0.8", linewidth=0.8)
    ax.plot(np.arange(len(taps)) - np.ravel(fit.origin)[index], taps, "k.-", markersize=3, linewidth=0.8)
    ax.set(xlabel="samples from the origin", ylabel="wavelet")
    return ax


def residual(traces: Any, fit: Fit, index: int = 0, ax: Any = None, times: Any = None) -> Any:
    """What the fit leaves of one trace. An echo that shows here was missed. The arguments are as for `trace`."""
    ax, times = _axis(ax), _times(fit, times)
    ax.plot(times, _row(traces, index) - _row(fit.fitted, index), color="0.4", linewidth=0.6)
    ax.set(xlim=_span(times), ylabel="residual")
    return ax


def section(values: Any, ax: Any = None, times: Any = None, traces: Any = None, fit: Fit | None = None) -> Any:
    """A gather as an image with time running down: its traces, its signal, or the like.

    Args:
        values: (..., n).
        ax, times: As for `trace`.
        traces: Each trace's place on the other axis; by default its number.
        fit: Adds its picks.
    """
    ax, values = _axis(ax), np.asarray(values, float)
    values = values.reshape(-1, values.shape[-1])
    times = np.arange(values.shape[1]) if times is None else np.asarray(times)
    traces = np.arange(len(values)) if traces is None else np.asarray(traces)
    # Each pixel shows its largest sample, or a spike would vanish among its neighbours.
    block = -(-len(times) // _MOST_PIXELS)
    blocks = np.pad(values, [(0, 0), (0, -len(times) % block)], constant_values=np.nan).reshape(len(values), -1, block)
    image = np.take_along_axis(blocks, np.argmax(np.nan_to_num(np.abs(blocks), nan=-1), 2)[..., None], 2)[..., 0]
    peaks = np.max(np.nan_to_num(np.abs(image), posinf=0), 1)
    limit = 0.35 * np.median(peaks[peaks > 0]) if peaks.any() else 1
    edges = _at(times, np.minimum(block * np.arange(image.shape[1] + 1), len(times)) - 0.5)
    colours = "RdBu_r" if fit is None else "gray"
    ax.pcolormesh(np.arange(len(values) + 1) - 0.5, edges, image.T, cmap=colours, vmin=-limit, vmax=limit)
    if fit is not None:
        table = events(fit)
        _marks(ax, table, table["trace"], _at(times, table["time"]), np.clip(1500 / len(values), 9, 40), ax.transData)
    ax.set(xlabel="trace", ylim=(edges[-1], edges[0]), xlim=(-0.5, len(values) - 0.5))
    ax.locator_params("x", integer=True)
    ax.xaxis.set_major_formatter(lambda place, _: f"{traces[int(place)]}" if 0 <= place < len(traces) else "")
    return ax


def overview(
    traces: Any, fit: Fit, index: int = 0, times: Any = None, unit: str = "samples", numbers: Any = None
) -> Any:
    """A figure of one trace, its events, its residual and its wavelet, above section images if there is a gather.

    Args:
        traces, fit, index, times: As for `trace`.
        unit: That of `times`.
        numbers: What to call each trace; by default its number.
    """
    count = int(np.prod(fit.status.shape))
    times, label = _natural(_times(fit, times), unit)
    layout = [[name, name, "wavelet"] for name in ("trace", "events", "residual")]
    figure = extras.require("matplotlib.figure", "plotting").Figure((12, 11 if count > 3 else 6), layout="constrained")
    top, *rest = figure.subfigures(2, height_ratios=[5, 6]) if count > 3 else [figure]
    axes = top.subplot_mosaic(layout, height_ratios=[3, 2, 1.2], width_ratios=[3, 3, 2])
    trace(traces, fit, index, axes["trace"], times).tick_params(labelbottom=False)
    amplitudes(fit, index, axes["events"], times).tick_params(labelbottom=False)
    residual(traces, fit, index, axes["residual"], times).set_xlabel(label, parse_math=False)
    wavelet(fit, index, axes["wavelet"])
    top.suptitle(f"trace {index if numbers is None else numbers[index]}: {_verdict(fit, index)}", x=0.01, ha="left")
    for bottom in rest:
        data, signal, left = bottom.subplots(1, 3, sharey=True, width_ratios=[3, 2, 2])
        section(traces - np.asarray(fit.baseline), data, times, numbers, fit).set_title("picks on the data")
        section(fit.signal, signal, times, numbers).set_title("signal")
        section(traces - np.asarray(fit.fitted), left, times, numbers).set_title("residual, on the data's scale")
        left.collections[0].set_clim(data.collections[0].get_clim())
        data.set_ylabel(label, parse_math=False)
        statuses = Counter(Status(status).name for status in np.ravel(fit.status))
        listed = ", ".join(f"{name} {number}" for name, number in statuses.most_common())
        typical = f"a typical one is {np.median(fit.explained):.1%} explained"
        bottom.suptitle(f"{count} traces shown: {listed}; {typical}", x=0.01, ha="left")
    return figure


def _marks(ax: Any, table: dict[str, np.ndarray], x: np.ndarray, y: np.ndarray, area: float, transform: Any) -> None:
    sizes = np.abs(table["amplitude"])
    areas = area * np.clip(sizes / np.quantile(sizes, 0.9), 0.15, 1.5) if sizes.any() else sizes
    for chosen, marker, colour in [(table["amplitude"] > 0, "^", _UP), (table["amplitude"] <= 0, "v", _DOWN)]:
        if chosen.any():
            alpha = np.clip(table["probability"][chosen] ** 2, 0.15, 1)
            ax.scatter(
                x[chosen],
                y[chosen],
                areas[chosen],
                colour,
                marker=marker,
                alpha=alpha,
                lw=0,
                transform=transform,
                zorder=3,
            )
    if (clipped := table["clipped"]).any():
        ring = {"facecolors": "none", "edgecolors": "darkorange", "lw": 0.6, "transform": transform}
        ax.scatter(x[clipped], y[clipped], 2.2 * area, label="clipped", **ring)


def _natural(times: np.ndarray, unit: str) -> tuple[np.ndarray, str]:
    """Times in a unit that suits their span, and the axis's label."""
    name, since, _ = unit.partition(" since ")
    seconds = file_axes.seconds_in(name)
    if seconds is None:
        return times, "sample" if unit == "samples" else unit
    times = seconds * (times - times[0] if since else times)
    name = next((name for name, length in _UNITS.items() if np.ptp(times) >= _LEAST_SPAN * length), "s")
    return times / _UNITS[name], f"time ({name}{' from the start' if since else ''})"


def _verdict(fit: Fit, index: int) -> str:
    count = len(_events_of(fit, index)["time"])
    status = Status(np.ravel(fit.status)[index]).name
    return f"{status}, {count} event{'s' * (count != 1)}, {np.ravel(fit.explained)[index]:.1%} explained"


def _events_of(fit: Fit, index: int) -> dict[str, np.ndarray]:
    """One trace's table, without making the whole gather's."""
    rows: Any = jax.tree.map(lambda values: _row(values, index), {"arrivals": fit.arrivals, "wavelet": fit.wavelet})
    return events(fit._replace(**rows))


def _at(times: np.ndarray, samples: np.ndarray) -> np.ndarray:
    return np.interp(samples, np.arange(len(times)), times)


def _span(times: np.ndarray) -> tuple[float, float] | None:
    return (times[0], times[-1]) if len(times) > 1 else None


def _axis(ax: Any) -> Any:
    return extras.require("matplotlib.pyplot", "plotting").subplots()[1] if ax is None else ax


def _row(values: Any, index: int) -> np.ndarray:
    return np.asarray(values).reshape(-1, np.shape(values)[-1])[index]


def _times(fit: Fit, times: Any) -> np.ndarray:
    return np.arange(fit.signal.shape[-1]) if times is None else np.asarray(times)
