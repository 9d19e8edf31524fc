"""`posterior`: draws of the signal, the wavelet and the parameters together."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg import _outcomes, deconvolution
from jbg._backend import batching
from jbg._numerics import arrays, checks
from jbg.estimation import bayesian, cleaning
from jbg.estimation.bayesian import Draw, Priors
from jbg.inference.problem import Observed
from jbg.inference.window import Rules


def posterior(
    key: Array,
    traces: Any,
    wavelet_length: int,
    *,
    chains: int = 4,
    draws: int = 500,
    warm_up: int = 200,
    origin: int | None = None,
    priors: Priors | None = None,
) -> dict[str, Array]:
    """Sample the model offset + wavelet * signal + white noise, each chain from its own blind search.

    Returns `signal`, `wavelet`, `offset`, `rate`, `spike_var` and `noise_var`, shaped (chain, draw, ...)
    after any leading axes of `traces`, which ArviZ reads as they are. Every draw is scaled to a wavelet of
    unit energy and aligned, in sign and shift, with the first chain's start. A failed trace gives NaN.
    """
    key, traces = checks.keys(key), deconvolution.checked_traces(traces)
    taps = deconvolution.checked_length(wavelet_length, traces)
    origin = deconvolution.LARGEST_TAP if origin is None else checks.whole("origin", origin, 0, taps - 1)
    sizes = checks.whole("chains", chains), checks.whole("draws", draws), checks.whole("warm_up", warm_up, 0)
    traces, offset = deconvolution.within_precision(traces)
    keys = batching.replicate_keys(key, batching.batch_shape(key, traces=(traces, 1)))
    keys = jax.vmap(partial(jax.random.split, num=sizes[0]))(keys.ravel()).reshape(*keys.shape, sizes[0])
    starts = deconvolution.learn_wavelet(keys, traces[..., None, :], taps, Rules(), 1.0, False).wavelet
    return _sample(keys, traces[..., None, :], starts, offset, origin, priors or Priors(), *sizes[1:])


@partial(jax.jit, static_argnums=(6, 7))
def _sample(
    keys: Array, traces: Array, starts: Array, offset: Any, origin: int, priors: Priors, draws: int, warm_up: int
) -> dict[str, Array]:
    priors = jax.tree.map(lambda value: jnp.asarray(value, traces.dtype), priors)
    return batching.broadcast_call(
        batching.rows(partial(_chain, draws, warm_up), batching.chunk_width(4 * draws * traces.shape[-1], 1)),
        keys,
        traces=(traces, 1),
        start=(starts, 1),
        reference=(starts[..., :1, :], 1),
        offset=(jnp.asarray(offset, traces.dtype)[..., None], 0),
        origin=(jnp.asarray(origin, jnp.int32), 0),
        priors=(priors, jax.tree.map(lambda _: 0, priors)),
    )


def _chain(
    draws: int,
    warm_up: int,
    key: Array,
    trace: Array,
    start: Array,
    reference: Array,
    offset: Array,
    origin: Array,
    priors: Priors,
) -> dict[str, Array]:
    taps, cleaned = len(start), cleaning.clean(trace, len(start))
    origin = jnp.where(origin == deconvolution.LARGEST_TAP, jnp.argmax(jnp.abs(reference)), origin)

    def advance(draw: Draw, index: Array, observed: Observed) -> Draw:
        return bayesian.step(jax.random.fold_in(key, index), draw, observed, priors)

    def turn(draw: Draw, index: Array) -> tuple[Draw, dict[str, Array]]:
        # The first half of the warm-up holds the wavelet, and lets the noise fall slowly, while spikes enter.
        held = draw._replace(wavelet=start, noise_var=jnp.maximum(draw.noise_var, 0.85 ** index.astype(trace.dtype)))
        held = held._replace(signal=draw.signal * jnp.sum(draw.wavelet * start))
        draw = advance(arrays.select(index < warm_up // 2, held, draw), index, cleaned.observed)
        return draw, aligned(draw)

    def aligned(draw: Draw) -> dict[str, Array]:
        overlaps = arrays.back_project(draw.wavelet, reference)
        best = jnp.argmax(jnp.abs(overlaps))
        late, norm = best - (taps - 1), jnp.linalg.norm(draw.wavelet) * jnp.sign(overlaps[best])
        signal = lax.dynamic_slice_in_dim(arrays.shift(draw.signal, late), taps - 1 - origin, len(trace))
        size = norm * cleaned.scale
        return {
            "signal": size * signal,
            "wavelet": arrays.shift(draw.wavelet, -late) / norm,
            "offset": offset + cleaned.offset + cleaned.scale * draw.offset,
            "rate": draw.rate,
            "spike_var": size**2 * draw.spike_var,
            "noise_var": cleaned.scale**2 * draw.noise_var,
        }

    zero = jnp.zeros((), trace.dtype)
    first = Draw(jnp.zeros(len(trace) + taps - 1, trace.dtype), start, zero, zero + 0.02, zero + 20, zero + 1)
    kept = jax.tree.map(lambda values: values[warm_up:], lax.scan(turn, first, jnp.arange(warm_up + draws))[1])
    return _outcomes.with_status(cleaned.status, kept)[0]
