"""The paper's method: stochastic EM on Model 1, started from EM on Model 2 or from a random wavelet."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jbg._backend import batching
from jbg._backend.entry import public
from jbg._numerics import checks
from jbg.estimation import stochastic_em, student_t
from jbg.estimation.stochastic_em import EMFit, Schedule
from jbg.inference.sweeps import Chain
from jbg.model import Params

# The paper gives no starting values for these. They suit any sparse trace; none is the truth of Table 1.
_RATE = 0.05
_BACKGROUND_SHARE = 1e-3


@public
def fit(
    key: Array,
    trace: Any,
    wavelet_length: int,
    schedule: str | Schedule = "sem",
    sampler: str = "joint",
    start: str = "student_t",
) -> EMFit:
    """One row of Table 1: stochastic EM from a start of its own.

    Args:
        key: One JAX key, or one for each trace.
        trace: (..., n). NaN marks a missing sample.
        wavelet_length: L.
        schedule: "mcem", "sem" or "saem", which have 300 sweeps each; or a `Schedule`.
        sampler: "collapsed" (the paper's M1) or "joint" (M2).
        start: "student_t" (the paper's PI) or "random" (its RI).

    Returns:
        The learned `params`, summaries of the n + L − 1 sites, and a `status` for each trace.
    """
    checks.choice("start", start, ("student_t", "random"))
    key, trace = checks.keys(key), checks.floats("trace", trace, 1)
    (trace,) = checks.not_differentiated("hybrid.fit", trace)
    taps = checks.whole("wavelet_length", wavelet_length, most=trace.shape[-1])
    keys = batching.replicate_keys(key, batching.batch_shape(key, trace=(trace, 1)))
    relaxed = student_t.fit(trace, taps) if start == "student_t" else None
    keys, params, chain = _hand_over(keys, trace, relaxed, taps)
    return stochastic_em.fit(keys, trace, params, schedule, sampler, chain=chain)


@partial(jax.jit, static_argnums=3)
def _hand_over(
    keys: Array, trace: Array, relaxed: student_t.StudentFit | None, taps: int
) -> tuple[Array, Params, Chain | None]:
    # A split, so that a random start never repeats the draw of a wavelet simulated from the same key.
    pairs = jax.vmap(partial(jax.random.split, num=5))(keys.ravel())[:, 3:]
    power = jnp.nanmean(trace * trace, -1)
    spike_var, chain = power / _RATE, None
    if relaxed is None:
        wavelet = jax.vmap(lambda key: jax.random.normal(key, (taps,), trace.dtype))(pairs[:, 0])
        wavelet = (wavelet / jnp.linalg.norm(wavelet, axis=-1, keepdims=True)).reshape(*keys.shape, taps)
        noise_var = power / 10
    else:
        # A failed trace has NaN here; with finite values stochastic EM reports the trace's own status.
        wavelet, signal = jnp.nan_to_num(relaxed.params.wavelet, nan=1), jnp.nan_to_num(relaxed.signal)
        noise_var = jnp.nan_to_num(relaxed.params.noise_var)
        chain = Chain(signal, signal * signal > 9 * noise_var[..., None])
    params = Params(wavelet, jnp.full_like(power, _RATE), spike_var, _BACKGROUND_SHARE * spike_var, noise_var)
    return pairs[:, 1].reshape(keys.shape), params, chain
