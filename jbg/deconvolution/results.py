"""The result of `deconvolve`, and how one trace's is put together in the user's units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbg._numerics import arrays
from jbg.deconvolution.background import Split
from jbg.deconvolution.cleaning import Cleaned
from jbg.deconvolution.learning import Learned
from jbg.deconvolution.tally import Arrivals, Tally
from jbg.model import Params
from jbg.status import failed

BY_SAMPLE = ("signal", "signal_std", "spike_probability", "fitted", "baseline", "arrivals")
_TOUCHING = 0.01  # the share of the wavelet's energy that must fall on a rail for its event to be clipped


class Fit(NamedTuple):
    """The result of `deconvolve`. A trace whose status is a failure has zeros throughout.

    Attributes:
        signal, signal_std: The posterior mean and deviation of the events and the background on the sample grid,
            shaped like the traces.
        spike_probability: The probability that an event is nearer to this sample than to any other.
        fitted, baseline: The trace without its noise, and the part of that which is not echoes.
        wavelet, origin: The wavelet, and the tap that an event's time marks.
        params: The rate and the variances. `noise_var` is that of the innovations.
        noise_ar: noise[k] = Σ noise_ar[i] · noise[k − 1 − i] + innovation.
        arrivals: Sums from which `jbg.events` makes its table.
        status: A `jbg.Status` for each trace.
        explained: The share of the trace's energy, less the baseline and any wild samples, that the fit explains.
        decay: Past the wavelet's last tap, each sample is this many times the one before. It is 0 for most.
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
    explained: Array
    decay: Array

    def cropped(self, length: int) -> Fit:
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
    split: Split,
    learned: Learned,
    norm: Array,
    origin: Array,
    offset: Array,
    status: Array,
) -> Fit:
    """One trace's fit. `mean` and `split` are for the cleaned trace and for the wavelet over its `norm`."""
    wavelet = learned.wavelet
    size = cleaned.scale / norm
    level = mean.baseline + split.level
    clean = mean.baseline + mean.echoes + split.echoes
    railed = arrays.back_project(jnp.abs(cleaned.samples.rail), (wavelet / norm) ** 2) > _TOUCHING
    arrivals = mean.arrivals._replace(
        amplitude=size * mean.arrivals.amplitude,
        amplitude_square=size**2 * mean.arrivals.amplitude_square,
        clipped=railed * mean.arrivals.probability,
    )

    def by_sample(sites: Array) -> Array:
        return on_samples(sites, cleaned, origin)

    def in_units(values: Array) -> Array:
        return offset + jnp.where(cleaned.muted, trace, cleaned.offset + cleaned.scale * values)

    left, whole = (jnp.sum(cleaned.samples.seen * (mean.repaired - values) ** 2) for values in (clean, level))
    fit = Fit(
        signal=size * by_sample(mean.signal + split.signal),
        signal_std=size * by_sample(jnp.sqrt(jnp.maximum(mean.signal_square - mean.signal**2, 0) + split.signal_var)),
        spike_probability=by_sample(mean.spikes),
        fitted=in_units(clean),
        baseline=in_units(level),
        wavelet=wavelet,
        origin=origin,
        params=Params(
            wavelet=wavelet,
            rate=mean.rate,
            spike_var=size**2 * mean.spike_var,
            background_var=size**2 * split.background_var,
            noise_var=cleaned.scale**2 * split.noise_var,
        ),
        noise_ar=split.noise_ar,
        arrivals=jax.tree.map(by_sample, arrivals),
        status=status,
        decay=learned.decay,
        explained=jnp.maximum(arrays.divide(whole - left, whole), 0),
    )
    return arrays.replace(failed(status), jax.tree.map(jnp.zeros_like, fit), fit)._replace(status=status)
