"""Pictures of a fit. Each function draws on a Matplotlib axis, or on a new one, and returns it."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from jbg import extras
from jbg.deconvolution import events
from jbg.status import Status

if TYPE_CHECKING:
    from jbg.deconvolution import Fit


def trace(traces: Any, fit: "Fit", index: int = 0, ax: Any = None, times: Any = None) -> Any:
    """One trace, with its fit, its baseline and its events. `index` counts traces in C order."""
    ax, times = _axis(ax), _times(fit, times)
    table, fitted = events(fit), _row(fit.fitted, index)
    samples = table["sample"][table["trace"] == index]
    ax.plot(times, _row(traces, index), color="0.6", linewidth=0.8, label="data")
    ax.plot(times, fitted, color="C0", linewidth=0.9, label="fit")
    ax.plot(times, _row(fit.baseline, index), color="C2", linewidth=0.9, label="baseline")
    ax.plot(
        times[samples],
        np.full(len(samples), 0.97),
        "v",
        color="C3",
        markersize=4,
        label="events",
        transform=ax.get_xaxis_transform(),
    )
    ax.margins(x=0, y=0.12)
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False, borderaxespad=0)
    ax.set_ylabel("trace")
    return ax


def wavelet(fit: "Fit", index: int = 0, ax: Any = None) -> Any:
    """One trace's wavelet, against samples from its origin."""
    ax, taps = _axis(ax), _row(fit.wavelet, index)
    ax.axhline(0, color="0.8", linewidth=0.8)
    ax.plot(np.arange(len(taps)) - np.ravel(fit.origin)[index], taps, ".-", markersize=3)
    ax.set(xlabel="samples from the origin", ylabel="wavelet")
    return ax


def residual(traces: Any, fit: "Fit", index: int = 0, ax: Any = None, times: Any = None) -> Any:
    """What the fit leaves of one trace. An echo that shows here was missed."""
    ax = _axis(ax)
    ax.plot(_times(fit, times), _row(traces, index) - _row(fit.fitted, index), color="0.4", linewidth=0.6)
    ax.margins(x=0)
    ax.set_ylabel("residual")
    return ax


def section(values: Any, ax: Any = None, times: Any = None, traces: Any = None) -> Any:
    """A gather as an image with time running down: its traces, its `fit.signal`, or the like."""
    ax, values = _axis(ax), np.asarray(values)
    values = values.reshape(-1, values.shape[-1])
    times = np.arange(values.shape[1]) if times is None else times
    traces = np.arange(len(values)) if traces is None else traces
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    limit = np.quantile(sizes, 0.995) if len(sizes) else 1
    extent = (traces[0] - 0.5, traces[-1] + 0.5, times[-1], times[0])
    ax.imshow(values.T, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", extent=extent)
    ax.set_xlabel("trace")
    return ax


def overview(
    traces: Any, fit: "Fit", index: int = 0, times: Any = None, unit: str = "samples", numbers: Any = None
) -> Any:
    """A figure of one trace, its residual and its wavelet, above section images if there is a gather."""
    count = int(np.prod(fit.status.shape))
    layout = [["trace", "trace", "wavelet"], ["residual", "residual", "wavelet"]]
    layout += [["data", "signal", "left"]] * (count > 3)
    figure = extras.require("matplotlib.figure", "plotting").Figure((12, 9 if count > 3 else 5), layout="constrained")
    axes = figure.subplot_mosaic(layout, height_ratios=[2, 1, 4][: len(layout)])
    trace(traces, fit, index, axes["trace"], times).set_title(
        f"trace {index if numbers is None else numbers[index]}: {_verdict(fit, index)}", loc="left"
    )
    residual(traces, fit, index, axes["residual"], times).set_xlabel(f"time ({unit})", parse_math=False)
    wavelet(fit, index, axes["wavelet"])
    if count > 3:
        images = {
            "data": traces - np.asarray(fit.baseline),
            "signal": fit.signal,
            "left": traces - np.asarray(fit.fitted),
        }
        for (name, values), title in zip(images.items(), ("data less baseline", "signal", "residual"), strict=True):
            section(values, axes[name], times, numbers).set_title(title)
        axes["left"].images[0].set_clim(axes["data"].images[0].get_clim())
        statuses = Counter(Status(status).name for status in np.ravel(fit.status))
        listed = ", ".join(f"{name} {number}" for name, number in statuses.most_common())
        figure.suptitle(f"{count} traces shown: {listed}; a typical one is {np.median(fit.explained):.1%} explained")
        axes["data"].set_ylabel(f"time ({unit})", parse_math=False)
    return figure


def _verdict(fit: "Fit", index: int) -> str:
    return f"{Status(np.ravel(fit.status)[index]).name}, {np.ravel(fit.explained)[index]:.1%} explained"


def _axis(ax: Any) -> Any:
    return extras.require("matplotlib.pyplot", "plotting").subplots()[1] if ax is None else ax


def _row(values: Any, index: int) -> np.ndarray:
    return np.asarray(values).reshape(-1, np.shape(values)[-1])[index]


def _times(fit: "Fit", times: Any) -> np.ndarray:
    return np.arange(fit.signal.shape[-1]) if times is None else np.asarray(times)
