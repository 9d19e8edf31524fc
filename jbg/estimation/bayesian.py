"""One step of the fully Bayesian sampler that the second paper proposes, for one trace.

The model is offset + wavelet * signal + white noise, with exact zeros between the spikes. Moves along the
shift and the scale, which the likelihood barely sees or not at all, keep the chain from sticking there.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jbg._backend import streams
from jbg._numerics import arrays
from jbg.inference import sliding
from jbg.inference.problem import Observed
from jbg.inference.window import Prior, Rules


class Priors(NamedTuple):
    """For a trace of zero mean and unit power. Taps have variance 1 / L and the offset `offset_var`; the rate
    is beta with these two counts; each variance is inverse-gamma with this shape and scale."""

    rate: Any = (1.0, 19.0)
    spike_var: Any = (1.0, 10.0)
    noise_var: Any = (0.5, 1e-7)
    offset_var: Any = 1.0


class Draw(NamedTuple):
    signal: Array
    wavelet: Array
    offset: Array
    rate: Array
    spike_var: Array
    noise_var: Array


def step(key: Array, draw: Draw, observed: Observed, priors: Priors) -> Draw:
    """Leaves the posterior as it is."""
    keys = jax.random.split(key, 4)
    reach = len(draw.wavelet) - 1
    present = arrays.back_project(observed.weights, jnp.ones_like(draw.wavelet)) > 0
    residual, weights = (
        arrays.pad(a, reach, reach) for a in (_residual(draw, observed), observed.weights / draw.noise_var)
    )
    prior = Prior(jnp.log(draw.rate / (1 - draw.rate)), draw.spike_var, jnp.array(False))
    signal = sliding.sweep(
        Rules(), streams.seed_of(keys[0]), jnp.int32(0), draw.signal, residual, weights, draw.wavelet, prior
    )
    draw = _shift_and_draw_wavelet(keys[1], draw._replace(signal=signal), observed, priors, present)

    count = jnp.sum(draw.signal != 0, dtype=signal.dtype)
    shapes = [
        priors.rate[0] + count,
        priors.rate[1] + jnp.sum(present) - count,
        priors.spike_var[0] + count / 2,
        priors.noise_var[0] + jnp.sum(observed.weights > 0) / 2,
        priors.spike_var[0] + len(draw.wavelet) / 2,
    ]
    on, off, for_spikes, for_noise, for_scale = jax.random.gamma(
        keys[2], jnp.stack(shapes).astype(signal.dtype), dtype=signal.dtype
    )
    spike_var = (priors.spike_var[1] + jnp.sum(draw.signal**2) / 2) / for_spikes
    noise_var = (priors.noise_var[1] + jnp.sum(observed.weights * _residual(draw, observed) ** 2) / 2) / for_noise
    # A Gibbs draw of c in (signal · c, wavelet / c, spike_var · c²).
    square = (len(draw.wavelet) * jnp.sum(draw.wavelet**2) / 2 + priors.spike_var[1] / spike_var) / for_scale
    scale = jnp.sqrt(square)
    return Draw(draw.signal * scale, draw.wavelet / scale, draw.offset, on / (on + off), spike_var * square, noise_var)


def _residual(draw: Draw, observed: Observed) -> Array:
    return observed.trace - draw.offset - arrays.convolve(draw.signal, draw.wavelet)


def _shift_and_draw_wavelet(key: Array, draw: Draw, observed: Observed, priors: Priors, present: Array) -> Draw:
    """Propose moving every spike by one sample, with the wavelet and offset integrated out; then draw them."""
    (trace, weights), taps = observed, len(draw.wavelet)
    prior_precision = jnp.append(jnp.full(taps, taps, trace.dtype), jnp.asarray(1 / priors.offset_var, trace.dtype))

    def regress(signal: Array) -> tuple[Array, Array, Array]:
        columns = jnp.vstack([arrays.sliding(signal, len(trace))[::-1], jnp.ones_like(trace)])
        weighted = columns * weights / draw.noise_var
        factor = jnp.linalg.cholesky(arrays.matmul(weighted, columns.T) + jnp.diag(prior_precision))
        mean = jax.scipy.linalg.cho_solve((factor, True), arrays.matmul(weighted, trace))
        misfit = jnp.sum(weights * (trace - arrays.matmul(mean, columns)) ** 2) / draw.noise_var
        return (factor, mean, -(misfit + jnp.sum(prior_precision * mean**2)) / 2 - jnp.sum(jnp.log(jnp.diag(factor))))

    uniform, normal = streams.draws(streams.seed_of(key), 0, (taps + 1,), trace.dtype)
    signals = jnp.stack([draw.signal, jnp.roll(draw.signal, jnp.where(uniform[0] < 0.5, -1, 1))])
    factors, means, evidence = jax.lax.map(regress, signals)
    chosen = ((jnp.log(uniform[1]) < evidence[1] - evidence[0]) & jnp.all(present | (signals[1] == 0))).astype(int)
    drawn = means[chosen] + solve_triangular(factors[chosen], normal, trans="T", lower=True)
    return draw._replace(signal=signals[chosen], wavelet=drawn[:-1], offset=drawn[-1])
