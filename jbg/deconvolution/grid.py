"""A sweep for the papers' own case: rigid events on the grid, with no rules.

Each event is then one number, and Gibbs moves by rank-one updates do what the general moves do, several times faster.
"""

import jax.numpy as jnp
from jax import Array

from jbg._numerics import arrays, gamma
from jbg.deconvolution import echoes, noise
from jbg.deconvolution.model import MODES, MOST_ORDER, WAVELET_MODE, Kind, Problem, State
from jbg.deconvolution.sweep import Swept
from jbg.inference import sliding
from jbg.inference.window import SpikePrior

# The updates square the problem, so past this ratio of an event's energy to the noise, rounding would steer them.
_MOST_SNR = {"float32": 1e6, "float64": 1e9}
_STEP = 2  # of the seed's stream


def resolves(state: State) -> Array:
    """Whether the precision is enough for this sweep."""
    whitened = noise.whitened_wavelet(state)
    energy = state.spike_var * arrays.matmul(whitened, whitened)
    return energy < _MOST_SNR[whitened.dtype.name] * noise.heated_variance(state)


def sweep(
    problem: Problem, state: State, errors: Array, seed: Array, uniform: Array, normal: Array, greedy: Array
) -> Swept:
    """Draw the rate, from a row of uniforms and normals for each of its two gammas, and move the events given it."""
    count = jnp.sum(state.counts)
    taps = len(state.wavelet)
    shapes = jnp.stack([problem.priors.rate[0] + count, problem.priors.rate[1] + problem.site_count - count])
    events, gaps = jnp.where(greedy, shapes, gamma.draw(shapes, uniform, normal))
    precision = state.noise.weights / noise.heated_variance(state)
    swept = sliding.sweep(
        seed,
        _STEP,
        signal=echoes.amplitudes(state),
        possible=problem.possible,
        residual=arrays.pad(errors, taps - 1, taps - 1 + MOST_ORDER),
        weights=arrays.pad(precision, taps - 1, taps - 1 + MOST_ORDER),
        wavelet=noise.whitened_wavelet(state),
        prior=SpikePrior(jnp.log(events / gaps), state.spike_var, greedy),
    )
    present = swept.signal != 0
    return Swept(
        events=state.events._replace(
            kind=jnp.where(present, Kind.ON_GRID, Kind.NONE).astype(jnp.int32),
            coefficients=jnp.where(jnp.arange(MODES) == WAVELET_MODE, swept.signal[:, None], 0),
        ),
        counts=jnp.sum(present, dtype=jnp.int32).astype(errors.dtype) * (jnp.arange(len(Kind)) == Kind.ON_GRID),
        errors=arrays.divide(swept.residual[taps - 1 :][: len(errors)], precision),
    )
