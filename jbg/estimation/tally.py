"""What is averaged over a chain's draws."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbg._numerics import arrays
from jbg.estimation.full_model import State
from jbg.inference.window import ARRIVAL_SPREAD, Rules


class Arrivals(NamedTuple):
    """An arrival is a spike together with its smaller neighbours, which place it between samples.

    Each field is a posterior mean, at each site, of: the indicator that an arrival is centred there,
    and that indicator times the arrival's amplitude, its offset in samples, and their squares.
    """

    probability: Array
    amplitude: Array
    amplitude_square: Array
    offset: Array
    offset_square: Array


class Tally(NamedTuple):
    signal: Array
    signal_square: Array
    spikes: Array
    arrivals: Arrivals
    baseline: Array
    whitener: Array
    rate: Array
    spike_var: Array
    noise_var: Array


def tally(rules: Rules, state: State) -> Tally:
    signal = state.signal
    found = _arrivals(signal, state.wavelet, (rules.min_distance or 0) > 1)
    noise_model = (state.baseline, state.colour.whitener, state.rate, state.spike_var, state.colour.variance)
    return Tally(signal, signal * signal, (signal != 0).astype(signal.dtype), found, *noise_model)


def _arrivals(signal: Array, wavelet: Array, always_join: bool) -> Arrivals:
    """The arrivals of one draw, for a wavelet of unit energy.

    Under a rough wavelet, adjacent spikes are told apart easily, and are not joined unless asked.
    """
    likeness = [jnp.sum(wavelet[lag:] * wavelet[: max(len(wavelet) - lag, 0)]) for lag in range(2 * ARRIVAL_SPREAD + 1)]
    lags = range(-ARRIVAL_SPREAD, ARRIVAL_SPREAD + 1)
    join = always_join | (likeness[1] > 0.5)
    padded = arrays.pad(jnp.where(join, signal, 0), ARRIVAL_SPREAD, ARRIVAL_SPREAD)
    near = {lag: padded[ARRIVAL_SPREAD + lag :][: len(signal)] if lag else signal for lag in lags}
    leads = signal != 0
    for lag in range(1, ARRIVAL_SPREAD + 1):
        leads &= (jnp.abs(signal) > jnp.abs(near[-lag])) & (jnp.abs(signal) >= jnp.abs(near[lag]))
    energy = sum((1 + (i != j)) * likeness[j - i] * near[i] * near[j] for i in lags for j in lags if i <= j)
    energy = jnp.where(leads, jnp.maximum(energy, 0), 0)
    offset = arrays.divide(sum(lag * jnp.abs(near[lag]) for lag in lags) * leads, sum(map(jnp.abs, near.values())))
    return Arrivals(leads.astype(signal.dtype), jnp.sign(signal) * jnp.sqrt(energy), energy, offset, offset * offset)
