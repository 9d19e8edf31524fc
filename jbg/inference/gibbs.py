"""The posterior of the signal under Model 1 with the parameters given, by Gibbs sampling."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import batching, streams
from jbg._backend.entry import public
from jbg._numerics import checks
from jbg.inference import problem, sweeps
from jbg.inference.problem import Observed
from jbg.inference.sweeps import SWEEPS, Chain, Expected
from jbg.model import Params, checked_params, with_ranks
from jbg.status import Status, failed


class Sampled(NamedTuple):
    """Posterior summaries for each site, and the last state of the chain."""

    mean: Array
    variance: Array
    spike_probability: Array
    last: Chain
    status: Array


@public
def sample(
    key: Array,
    trace: Any,
    params: Params,
    sweeps: int = 400,
    sampler: str = "collapsed",
    *,
    burn_in: int | None = None,
    start: Chain | None = None,
    weights: Any = None,
) -> Sampled:
    """Run one chain for each trace, and average its sweeps.

    Args:
        key: One JAX key, or one for each trace.
        trace: (..., n). NaN marks a missing sample.
        params: Model 1, with a wavelet of (..., L) and the rest (...).
        sweeps, burn_in: How many there are in all, and how many are left out first: a quarter by default.
        sampler: "collapsed" (the paper's M1) or "joint" (M2).
        start: The chain's first state. Without one it begins empty, with a noise variance that falls from the trace's
            power to its true value during the burn-in.
        weights: (..., n). Sample k has noise of variance `noise_var / weights[k]`.

    Returns:
        Summaries of (..., n + L − 1), oldest site first, and a `status` for each trace.
    """
    checks.choice("sampler", sampler, SWEEPS)
    sweeps = checks.whole("sweeps", sweeps)
    burn_in = sweeps // 4 if burn_in is None else checks.whole("burn_in", burn_in, 0, sweeps - 1)
    observed = problem.checked_observed(trace, weights)
    params = checked_params(params, observed.trace)
    cooling = 3 * burn_in // 4 if start is None else 0
    start = checked_chain(start, observed, params.wavelet)
    start, observed, params = checks.not_differentiated("gibbs.sample", start, observed, params)
    return _sample(checks.keys(key), start, observed, params, sampler, sweeps, burn_in, cooling)


def sweep(key: Array, chain: Chain, observed: Observed, params: Params, sampler: str) -> tuple[Chain, Expected]:
    """One sweep for one replicate, on arrays already checked: the step that stochastic EM repeats."""

    def kernel(key: Array, *args: Any) -> tuple[Chain, Expected]:
        return SWEEPS[sampler](streams.seed_of(key), jnp.int32(0), *args)

    return _call(kernel, sampler, key, chain, observed, params)


def sampler_floor(params: Params, sampler: str) -> Array:
    """The least noise variance that a sampler is given. Only M1 subtracts nearly equal precisions."""
    return problem.noise_floor(params.wavelet, params.spike_var) * (1 if sampler == "collapsed" else 1e-6)


def checked_chain(start: Chain | None, observed: Observed, wavelet: Array) -> Chain:
    """A chain's state as arrays with one entry a site; empty if there is none."""
    signal, spikes = (0.0, False) if start is None else start
    return Chain(
        problem.checked_sites("start.signal", signal, observed, wavelet),
        problem.checked_sites("start.spikes", spikes, observed, wavelet) != 0,
    )


CHAIN_RANKS = Chain(1, 1)  # type: ignore[arg-type]


def input_status(observed: Observed, params: Params) -> Array:
    """The failure, if any, that the inputs make certain."""
    trace, weights = problem.without_missing(observed)
    variances = jnp.stack([params.spike_var, params.background_var, params.noise_var])
    valid = jnp.all(jnp.isfinite(params.wavelet), 0) & jnp.all(jnp.isfinite(variances) & (variances >= 0), 0)
    valid &= (params.rate >= 0) & (params.rate <= 1)
    valid &= jnp.min(weights, 0) >= 0  # On a GPU, XLA takes seconds to fold `all` over constant weights.
    return _outcomes.first_status(
        (~jnp.all(jnp.isfinite(trace), 0), Status.NOT_FINITE),
        (~valid, Status.BAD_PARAMETERS),
        (~jnp.any(weights > 0, 0), Status.TOO_FEW_SAMPLES),
    )


def _run(
    sampler: str, count: int, burn_in: int, cooling: int, key: Array, chain: Chain, observed: Observed, params: Params
) -> Sampled:
    seed, status = streams.seed_of(key), input_status(observed, params)
    observed = problem.without_missing(observed)
    floor = sampler_floor(params, sampler)
    noise_var = jnp.maximum(params.noise_var, floor)
    hottest = jnp.maximum(jnp.mean(observed.weights * observed.trace**2, 0), noise_var)

    def step(carry: tuple[Chain, Expected], index: Array) -> tuple[tuple[Chain, Expected], None]:
        chain, total = carry
        heat = jnp.maximum(cooling - index, 0).astype(noise_var.dtype) / max(cooling, 1)
        tempered = params._replace(noise_var=noise_var * (hottest / noise_var) ** heat)
        chain, expected = SWEEPS[sampler](seed, index, chain, observed, tempered)
        return (chain, jax.tree.map(lambda a, b: jnp.where(index < burn_in, 0, a + b), total, expected)), None

    zeros = jnp.zeros_like(chain.signal)
    (chain, total), _ = lax.scan(step, (chain, Expected(zeros, zeros, zeros)), jnp.arange(count))
    mean, square, probability = (jnp.where(failed(status), jnp.nan, a / (count - burn_in)) for a in total)
    status = _outcomes.first_status(
        (failed(status), status),
        (~jnp.all(jnp.isfinite(mean + probability), 0), Status.ILL_CONDITIONED),
        (params.noise_var < floor, Status.PRECISION_LIMITED),
    )
    return Sampled(mean, jnp.maximum(square - mean * mean, 0), probability, chain, status)


@partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _sample(key: Array, start: Chain, observed: Observed, params: Params, sampler: str, *lengths: Any) -> Sampled:
    return _call(partial(_run, sampler, *lengths), sampler, key, start, observed, params)


def _call(kernel: batching.Kernel, sampler: str, key: Array, start: Chain, observed: Observed, params: Params) -> Any:
    width = sweeps.chunk_width(sampler, start.signal, params.wavelet.shape[-1])
    return batching.broadcast_call(
        batching.lanes(kernel, width),
        key,
        start=(start, CHAIN_RANKS),
        observed=(observed, problem.OBSERVED_RANKS),
        params=with_ranks(params),
    )
