"""The result of `deconvolve`, and how one trace's is put together in the user's units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbg._numerics import arrays
from jbg.deconvolution.cleaning import Cleaned
from jbg.deconvolution.tally import Arrivals, Tally
from jbg.model import Params
from jbg.status import failed

BY_SAMPLE = ("signal", "signal_std", "spike_probability", "fitted", "baseline", "arrivals")


class Fit(NamedTuple):
    """The result of `deconvolve`. A trace whose status is a failure has zeros throughout.

    Attributes:
        signal, signal_std: The posterior mean and deviation of the events on the sample grid, shaped like the traces.
        spike_probability: The probability that an event is nearer to this sample than to any other.
        fitted, baseline: The trace without its noise, and the part of that which is not echoes.
        wavelet, origin: The wavelet, and the tap that an event's time marks.
        params: The rate and the variances. `noise_var` is that of the innovations.
        noise_ar: noise[k] = Σ noise_ar[i] · noise[k − 1 − i] + innovation.
        arrivals: Sums from which `jbg.events` makes its table.
        status: A `jbg.Status` for each trace.
    """

    signal: Array
    signal_std: Array
    spike_probability: Array
    fitted: Array
    baseline: Array
    wavelet: Array
    origin: Array
    params: Params
    noise_ar: Array
    arrivals: Arrivals
    status: Array

    def cropped(self, length: int) -> "Fit":
        """The fit of the first `length` samples, as after padding traces with NaN."""
        by_sample = {name: getattr(self, name) for name in BY_SAMPLE}
        return self._replace(**jax.tree.map(lambda values: values[..., :length], by_sample))


def on_samples(sites: Array, cleaned: Cleaned, origin: Array) -> Array:
    """Each site's value at the sample that its wavelet's `origin` falls on."""
    length = len(cleaned.muted)
    return jnp.where(cleaned.muted, 0, arrays.cut(sites, len(sites) - length - origin, length))


def assemble(
    trace: Array,
    cleaned: Cleaned,
    mean: Tally,
    wavelet: Array,
    norm: Array,
    origin: Array,
    offset: Array,
    status: Array,
) -> Fit:
    """One trace's fit. `mean` is for the cleaned trace and for the wavelet over its `norm`."""
    size = cleaned.scale / norm
    by_site = mean.signal, mean.signal_square, mean.spikes, mean.arrivals
    signal, square, spikes, arrivals = jax.tree.map(lambda sites: on_samples(sites, cleaned, origin), by_site)
    baseline = offset + jnp.where(cleaned.muted, trace, cleaned.offset + cleaned.scale * mean.baseline)
    fit = Fit(
        signal=size * signal,
        signal_std=size * jnp.sqrt(jnp.maximum(square - signal**2, 0)),
        spike_probability=spikes,
        fitted=baseline + jnp.where(cleaned.muted, 0, cleaned.scale * mean.echoes),
        baseline=baseline,
        wavelet=wavelet,
        origin=origin,
        params=Params(
            wavelet=wavelet,
            rate=mean.rate,
            spike_var=size**2 * mean.spike_var,
            background_var=jnp.zeros_like(size),
            noise_var=cleaned.scale**2 * mean.noise_var,
        ),
        noise_ar=0 - mean.whitener[1:],
        arrivals=arrivals._replace(
            amplitude=size * arrivals.amplitude, amplitude_square=size**2 * arrivals.amplitude_square
        ),
        status=status,
    )
    return arrays.select(failed(status), jax.tree.map(jnp.zeros_like, fit), fit)._replace(status=status)
