"""`posterior`: draws of the signal, the wavelet and the parameters together."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import batching, dispatch, streams
from jbg._backend.compiling import single_kernel
from jbg._backend.entry import public
from jbg._numerics import arrays, checks
from jbg.deconvolution import caution, chain, cleaning, convergence, learning, noise, options, results, schedule, tally
from jbg.deconvolution.chain import Wavelet
from jbg.deconvolution.cleaning import DEFECT_RANKS, Cleaned, Defects
from jbg.deconvolution.learning import LEARNED_RANKS, Learned
from jbg.deconvolution.model import KnownColour, Problem, Rules, State
from jbg.deconvolution.schedule import Stage
from jbg.estimation.bayesian import Priors
from jbg.status import Status

MOST_R_HAT = 1.01
_FEWEST_DRAWS = 4  # for an R-hat
_STEPS_A_DRAW = 3
_ALWAYS = 1 << 30
# A pilot finds the events under the search's wavelet, and goes on under the repulsion that it calls for. The chain
# then lets the wavelet go, and draws.
SCHEDULE = (
    Stage(cooling=1.15, settling=20, white=6, held=_ALWAYS, climbs=3),
    Stage(settling=12, white=0, held=_ALWAYS, reluctance=0.0, climbs=3),
    Stage(settling=10, white=0, held=10, reluctance=0.0, draws=1, climbs=0),
)
_JUDGED = ("wavelet", "offset", "rate", "spike_var", "noise_var")


@jax.tree_util.register_pytree_node_class
class Posterior(dict[str, Array]):
    """Draws by name, with a verdict on them for each trace.

    Attributes:
        r_hat: The worst R-hat of the signal, the wavelet's taps, the offset, the rate and the two variances.
        status: A `jbg.Status`, which is `DISAGREEMENT` where `r_hat` is over 1.01.
    """

    def __init__(self, draws: dict[str, Array], r_hat: Array, status: Array) -> None:
        super().__init__(draws)
        self.r_hat = r_hat
        self.status = status

    def tree_flatten(self) -> tuple[tuple, None]:
        return (dict(self), self.r_hat, self.status), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple) -> Posterior:
        return cls(*children)


class _Draw(NamedTuple):
    """In the chain's own units."""

    signal: Array
    wavelet: Array
    offset: Array
    event_count: Array
    spike_var: Array
    noise_var: Array
    noise_ar: Array


@public
def posterior(
    key: Array,
    traces: Any,
    wavelet_length: int,
    *,
    positive: bool = False,
    min_distance: int | None = None,
    chains: int = 4,
    draws: int = 500,
    warm_up: int = 200,
    origin: int | str | None = None,
    priors: Priors | None = None,
) -> Posterior:
    """Sample the model that `deconvolve` fits, the wavelet included. Each chain starts from its own blind search.

    Args:
        key, traces, wavelet_length, positive, min_distance, origin: As for `deconvolve`.
        chains: How many chains there are for each trace.
        draws, warm_up: How many draws each chain keeps, and how many it discards before those.
        priors: Those of the rate, the variances and the offset.

    Returns:
        `signal`, `wavelet`, `offset` (the baseline's mean), `rate`, `spike_var`, `noise_var` and `noise_ar`, shaped
        (chain, draw, ...) after any leading axes of `traces`, which ArviZ reads as they are. Every draw is scaled to
        a wavelet of unit energy, and aligned with the first chain's start in shift and, unless `positive`, in sign.
        A failed trace gives NaN. The dictionary's `status` says whether the chains agree.
    """
    key = checks.keys(key)
    traces, priors = checks.not_differentiated("posterior", traces, priors)
    traces, offset = options.checked_traces(traces)
    taps = options.checked_length(wavelet_length, traces)
    settings = options.checked_settings(traces.dtype, positive=positive, min_distance=min_distance)
    origin = options.checked_origin(origin, taps, default=options.LARGEST_TAP)
    chains = checks.whole("chains", chains)
    draws = checks.whole("draws", draws)
    warm_up = checks.whole("warm_up", warm_up, 0)

    keys = batching.replicate_keys(key, batching.batch_shape(key, traces=(traces, 1)))
    keys = jax.vmap(partial(jax.random.split, num=chains))(keys.ravel()).reshape(*keys.shape, chains)
    traces = traces[..., None, :]
    priors = jax.tree.map(lambda value: jnp.asarray(value, traces.dtype), priors or Priors())

    def sample(starts: Learned) -> tuple[dict[str, Array], Array]:
        return batching.broadcast_call(
            dispatch.heavy(_chain, (settings.rules, draws)),
            keys,
            traces=(traces, 1),
            defects=(cleaning.survey(traces, taps), DEFECT_RANKS),
            start=(starts, LEARNED_RANKS),
            reference=(starts.wavelet[..., :1, :], 1),
            offset=(offset[..., None], 0),
            origin=(np.asarray(origin, np.int32), 0),
            warm_up=(np.asarray(warm_up, np.int32), 0),
            priors=(priors, jax.tree.map(lambda _: 0, priors)),
        )

    unknown = learning.given(np.zeros((1, taps), traces.dtype))
    dispatch.rehearse(partial(sample, unknown))
    starts = learning.learn(keys, traces, unknown.wavelet, blind=True, settings=settings)
    return _judged(*sample(starts), starts.status)


@jax.jit
def _judged(found: dict[str, Array], status: Array, search_status: Array) -> Posterior:
    """The statuses have the traces' leading axes, and then the chains'."""
    rates = found["rate"]
    enough = rates.shape[-1] >= _FEWEST_DRAWS
    r_hat = _worst_r_hat(found, status.shape) if enough else jnp.full(status.shape[:-1], jnp.inf, rates.dtype)
    status = _outcomes.first_status(
        (status[..., 0] != 0, status[..., 0]),
        (jnp.all(search_status == Status.NO_SPIKES, -1), Status.NO_SPIKES),
        (~(r_hat <= MOST_R_HAT), Status.DISAGREEMENT),
    )
    return Posterior(found, *_outcomes.with_status(status, r_hat))


def _worst_r_hat(found: dict[str, Array], shape: tuple[int, ...]) -> Array:
    """`shape` is the traces' leading axes, and then the chains'."""
    draws = found["rate"].shape[-1]
    judged = jnp.concatenate([found[name].reshape(*shape, draws, -1) for name in _JUDGED], -1)
    each = jnp.vectorize(convergence.r_hat, signature="(c,d)->()")(jnp.moveaxis(judged, -1, 0))
    return jnp.maximum(
        jnp.max(each, 0), jnp.vectorize(convergence.pooled_r_hat, signature="(c,d,n)->()")(found["signal"])
    )


def _chain(
    rules: Rules,
    draws: int,
    key: Array,
    trace: Array,
    defects: Defects,
    start: Learned,
    reference: Array,
    offset: Array,
    origin: Array,
    warm_up: Array,
    priors: Priors,
) -> tuple[dict[str, Array], Array]:
    taps = len(reference)
    seed = streams.seed_of(key)
    cleaned = cleaning.clean(trace, defects, jnp.zeros_like(offset), start.wary)
    unknown = KnownColour(order=jnp.int32(-1), whitener=start.pooled.whitener)
    problem = chain.problem_of(jax.tree.map(lambda values: values[None], cleaned.samples), taps, priors, unknown)
    first = chain.init(problem, start.wavelet, rigid=start.rigid_odds > 0, decay=start.decay)

    def run(carry: tuple[State, _Draw], index: Array) -> tuple[tuple[State, _Draw], None]:
        state, kept = carry
        stage = schedule.row_of(SCHEDULE, index)
        stage = stage._replace(
            draws=stage.draws * _STEPS_A_DRAW * (warm_up + draws), white=jnp.where(start.coloured, 0, stage.white)
        )
        state, (kept, _) = schedule.run(
            rules, Wavelet.DRAW, problem, streams.fold_in(seed, index), state, stage, _keep, (kept, warm_up)
        )
        return (single_kernel(caution.cautious)(problem, state), kept), None

    blank = jax.tree.map(
        lambda field: jnp.zeros((draws, *field.shape), field.dtype), jax.eval_shape(_draw_of, problem, first)
    )
    (_, kept), _ = lax.scan(run, (first, blank), jnp.arange(len(SCHEDULE), dtype=jnp.int32))

    origin = options.resolved_origin(origin, reference)
    found = jax.vmap(partial(_aligned, rules, cleaned, reference, origin))(kept)
    events, gaps = problem.priors.rate
    found["rate"] = jax.random.beta(
        jax.random.fold_in(key, len(SCHEDULE)),
        events + kept.event_count,
        gaps + problem.site_count - kept.event_count,
        dtype=trace.dtype,
    )
    found["offset"] += offset
    return _outcomes.with_status(cleaned.status, found)


def _draw_of(problem: Problem, state: State) -> _Draw:
    return _Draw(
        signal=tally.on_sites(state)[0],
        wavelet=state.wavelet,
        offset=arrays.matmul(problem.seen.ravel(), noise.whole_baseline(state)) / problem.sample_count,
        event_count=jnp.sum(state.counts),
        spike_var=state.spike_var,
        noise_var=state.noise.variance,
        noise_ar=0 - state.noise.whitener[1:],
    )


def _keep(problem: Problem, record: tuple[_Draw, Array], step: Array, state: State) -> tuple[_Draw, Array]:
    """Store the state at every `_STEPS_A_DRAW`th step after the warm-up, whose length the record holds too."""
    kept, warm_up = record
    number = step // _STEPS_A_DRAW - warm_up

    def store(kept: _Draw) -> _Draw:
        return jax.tree.map(
            lambda field, entry: arrays.put(field, number, entry), kept, single_kernel(_draw_of)(problem, state)
        )

    return arrays.when((step % _STEPS_A_DRAW == 0) & (number >= 0), store, kept), warm_up


def _aligned(rules: Rules, cleaned: Cleaned, reference: Array, origin: Array, draw: _Draw) -> dict[str, Array]:
    """A draw in the user's units, with the scale, shift and sign that the data cannot fix taken from `reference`."""
    overlaps = arrays.back_project(draw.wavelet, reference)
    best = jnp.argmax(overlaps if rules.positive else jnp.abs(overlaps))
    late = best - (len(reference) - 1)
    norm = jnp.linalg.norm(draw.wavelet) * (1 if rules.positive else jnp.sign(overlaps[best]))
    size = norm * cleaned.scale
    return {
        "signal": size * results.on_samples(arrays.shift(draw.signal, late), cleaned, origin),
        "wavelet": arrays.shift(draw.wavelet, -late) / norm,
        "offset": cleaned.offset + cleaned.scale * draw.offset,
        "spike_var": size**2 * draw.spike_var,
        "noise_var": cleaned.scale**2 * draw.noise_var,
        "noise_ar": draw.noise_ar,
    }
