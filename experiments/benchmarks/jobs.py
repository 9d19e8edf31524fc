"""What is timed: each job's data, jbg's call, and its peers' calls on the same data."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import jbg
from experiments.benchmarks import loops, sparse_peers, state_space_peers
from jbg import mixture
from jbg.estimation import direct, hybrid, student_t
from jbg.inference import ep, gibbs, gml, kalman

PRIOR = (0.03, 1.0, 1e-4, 0.01)  # Table 1's rate, spike, background and noise variances
_BAND_LIMITED = (0.05, 1.0, 0.0, 5e-4)
_RICKER = jbg.ricker(0.1) / np.linalg.norm(jbg.ricker(0.1))
_DECONVOLVE = ("deconvolve", "-o", "out", "--force")


class Peer(NamedTuple):
    """A slow peer is timed on at most `most` replicates, and its time scaled up."""

    call: Callable[..., Any]
    most: int | None = None


class Job(NamedTuple):
    """`ours(keys, *data)` gives jbg's result, and `answer` picks the part that the peers compute too.

    With a `truth`, answers are compared with it rather than with each other. `command` has the words that
    do the job as `jbg ... FILE`. Where `serial` is set, the peers use one core each. `variants` are other calls
    of jbg on the same data. `gpu_peers` take the whole batch on the card.
    """

    data: tuple[np.ndarray, ...]
    ours: Callable[..., Any]
    answer: Callable[[Any], Any] = np.asarray
    peers: dict[str, Peer] | None = None
    truth: np.ndarray | None = None
    command: tuple[str, ...] = ()
    serial: bool = False
    variants: dict[str, Callable[..., Any]] | None = None
    gpu_peers: dict[str, Callable[..., Any]] | None = None


def _each(function: Callable[..., Any]) -> Callable[..., np.ndarray]:
    return lambda *data: np.array([function(*row) for row in zip(*data, strict=True)])


def _samples(count: int, n: int) -> tuple[np.ndarray]:
    rng = np.random.default_rng(0)
    return (rng.normal(size=(count, n)) * np.where(rng.random((count, n)) < 0.1, 101**0.5, 1),)


def _traces(count: int, n: int, wavelets: Any, prior: tuple = PRIOR) -> tuple[Any, np.ndarray]:
    wavelets = (
        2 * np.random.default_rng(0).normal(size=(count, wavelets))
        if np.ndim(wavelets) == 0
        else np.tile(wavelets, (count, 1))
    )
    return jax.device_get(jbg.simulate(jax.random.key(0), jbg.Params(wavelets, *prior), n)), wavelets


def mgml(count: int, n: int) -> Job:
    peers = {"NumPy": Peer(loops.numpy_mgml), "NumPy in threads": Peer(partial(loops.threaded, loops.numpy_mgml))}
    job = Job(_samples(count, n), lambda _, z: mixture.mgml(z), lambda found: found.params.noise_var, peers)
    return job._replace(gpu_peers={"CuPy": loops.cupy_mgml})


def ml(count: int, n: int) -> Job:
    def numba(z: np.ndarray) -> np.ndarray:
        return loops.threaded(lambda z: loops.numba_ml(z, 1e-8 if z.dtype == float else 1e-4), z)

    def scikit_learn(z: np.ndarray) -> float:
        """It also fits the means, so its likelihood is a little higher."""
        from sklearn.mixture import GaussianMixture

        return len(z) * float(GaussianMixture(2).fit(z[:, None]).score(z[:, None]))

    peers = {"Numba, plain EM in float64": Peer(numba, 20_000), "scikit-learn": Peer(_each(scikit_learn), 5)}
    return Job(
        _samples(count, n),
        lambda _, z: mixture.ml(z),
        lambda found: found.log_likelihood,
        peers,
        command=("mixture", "--json"),
    )


def _kalman(smooth: bool, count: int, n: int, taps: int) -> Job:
    def vmapped(peer: Callable[..., Any]) -> Peer:
        # Their batched LAPACK calls deadlock if every core is a device, so judge them by `cpu_ratio`.
        return Peer(jax.jit(jax.vmap(partial(peer, smooth))), max(4_000_000 // (n * taps * taps), 1))

    truth, wavelets = _traces(count, n, taps)
    peers = {name: vmapped(getattr(state_space_peers, name)) for name in ("dynamax", "cuthbert")}
    peers["statsmodels"] = Peer(_each(partial(state_space_peers.statsmodels, smooth)), 20)
    # One long trace is for a filter that is parallel in time. None has room for a wider one's matrices.
    on_gpu = state_space_peers.dynamax_parallel if count == 1 else state_space_peers.dynamax
    job = Job(
        data=(truth.trace, wavelets, truth.variances, np.full(count, PRIOR[-1])),
        ours=lambda _, *data: kalman.log_likelihood(*data),
        peers=peers if count * n < 1_000_000 else {},  # Those sizes only show how the time grows.
        gpu_peers={"dynamax": vmapped(on_gpu).call} if count * n * taps**2 < 900_000_000 else None,
    )
    if smooth:
        return job._replace(ours=lambda _, *data: kalman.smooth(*data), answer=lambda found: found.mean[:, taps - 1 :])
    return job


def filtering(count: int, n: int, taps: int) -> Job:
    return Job(_kalman(False, count, n, taps).data, lambda _, *data: kalman.filter(*data))


def gradient(count: int, n: int, taps: int) -> Job:
    """The likelihood's gradient with respect to the wavelet."""
    ours = jax.jit(jax.grad(lambda _, *data: kalman.log_likelihood(*data).sum(), 2))
    dynamax = jax.jit(jax.vmap(jax.grad(partial(state_space_peers.dynamax, False), 1)))
    job = _kalman(False, count, n, taps)
    return job._replace(ours=ours, peers={"dynamax": Peer(dynamax, 4_000_000 // (n * taps * taps))}, gpu_peers=None)


def _gibbs(sampler: str, count: int, n: int, taps: int) -> Job:
    truth, wavelets = _traces(count, n, taps)
    sweeps, loop = (100, loops.numba_joint) if sampler == "joint" else (40, loops.numba_collapsed)

    def ours(keys: jax.Array, traces: Any, wavelets: Any) -> gibbs.Sampled:
        return gibbs.sample(keys, traces, jbg.Params(wavelets, *PRIOR), sweeps, sampler)

    numba = partial(loops.threaded, lambda *data: loop(np.random.default_rng(0), *data, sweeps, (0,) * taps, *PRIOR))
    return Job(
        (truth.trace, wavelets), ours, lambda found: found.spike_probability, {"Numba": Peer(numba)}, truth.spikes
    )


def blind(count: int, n: int, taps: int) -> Job:
    truth, _ = _traces(count, n, taps)
    sporco = Peer(_each(lambda trace: sparse_peers.sporco(trace[None], 2 * taps, 0.05, starts=1)[0][0]), 6)
    ours = partial(jbg.deconvolve, wavelet_length=taps, origin=0)
    peers = {"SPORCO": sporco} if n < 1000 and count <= 100 else None
    return Job(
        (truth.trace,),
        ours,
        lambda fit: fit.signal,
        peers,
        truth.signal[:, -n:],
        (*_DECONVOLVE, "--wavelet-length", str(taps)),
        True,
    )


def known(count: int, n: int) -> Job:
    wavelet = _RICKER
    truth, _ = _traces(count, n, wavelet, _BAND_LIMITED)
    solvers = {"LassoLarsCV": sparse_peers.lasso_cv, "pysusie": sparse_peers.susie}
    peers = {
        name: Peer(_each(partial(solver, wavelet=wavelet)), 8)
        for name, solver in solvers.items()
        if n < 1000 and count <= 100
    }
    peers |= {"PyLops FISTA": _fista(wavelet)} if n < 1000 else {}
    command = (*_DECONVOLVE, "--ricker", "25", "--sample-rate", "250")
    return Job(
        (truth.trace,),
        partial(jbg.deconvolve, wavelet=wavelet),
        lambda fit: fit.signal,
        peers,
        truth.signal[:, -n:],
        command,
        True,
    )


def oversampled(count: int, n: int, taps: int) -> Job:
    """The same 16 or so events under one Ricker, sampled more or less finely."""
    wavelet = jbg.ricker(3 / (taps - 2))
    wavelet /= np.linalg.norm(wavelet)
    truth, _ = _traces(count, n, wavelet, (16 / n, 1.0, 0.0, 5e-4))
    return Job((truth.trace,), partial(jbg.deconvolve, wavelet=wavelet))


def _fista(wavelet: np.ndarray) -> Peer:
    """Each core solves a share of the batch."""
    return Peer(partial(loops.threaded, partial(sparse_peers.fista, wavelet=wavelet)))


def propagation(count: int, n: int, taps: int) -> Job:
    """EP on `band_limited`, or with a random wavelet of another length; and the cost of its evidence's gradient."""
    ricker = taps == len(_RICKER)
    prior = _BAND_LIMITED if ricker else PRIOR
    truth, wavelets = _traces(count, n, _RICKER if ricker else taps, prior)

    def ours(_: jax.Array, traces: Any, wavelets: Any) -> ep.Approximated:
        return ep.posterior(traces, jbg.Params(wavelets, *prior))

    def evidence(traces: Any, wavelets: Any) -> jax.Array:
        return ep.posterior(traces, jbg.Params(wavelets, *prior)).log_evidence.sum()

    fista = _fista(_RICKER).call
    peers = {"PyLops FISTA": Peer(lambda traces, _: fista(traces))} if ricker and n < 1000 else None
    variants = {
        "gradient": jax.jit(jax.grad(evidence, 1)),
        "value and gradient": jax.jit(jax.value_and_grad(evidence, 1)),
    }
    data = truth.trace, wavelets
    return Job(
        data, ours, lambda found: found.mean[:, -n:], peers, truth.signal[:, -n:], serial=True, variants=variants
    )


def _without_peer(call: Callable[..., Any]) -> Callable[..., Job]:
    def job(count: int, n: int, taps: int = 0) -> Job:
        if not taps:
            return Job(_samples(count, n), call)
        truth, wavelets = _traces(count, n, taps)
        return Job((truth.trace, wavelets), call)

    return job


_KALMAN_SIZES = [
    (2000, 200, 10),
    (20_000, 200, 10),
    (777, 130, 17),
    (500, 300, 40),
    (1, 1_000_000, 10),
    (1, 100_000, 10),
]

# For each job, its sizes: (replicates, samples) and, with a wavelet, taps. The first is the headline. It and the
# last are also timed through the other interfaces.
JOBS: dict[str, tuple[Callable[..., Job], list[tuple[int, ...]]]] = {
    "mgml": (
        mgml,
        [
            (100_000, 70),
            (1_000_000, 5),
            (200_000, 20),
            (30_000, 163),
            (7000, 700),
            (800, 6000),
            (20, 100_000),
            (20, 1_000_000),
        ],
    ),
    "ml": (ml, [(20_000, 70), (50_000, 20), (200, 5000)]),
    "likelihood": (partial(_kalman, False), _KALMAN_SIZES),
    "smoother": (partial(_kalman, True), _KALMAN_SIZES),
    "filter": (filtering, [(2000, 200, 10), (1, 100_000, 10)]),
    "gradient": (gradient, [(2000, 200, 10), (100, 300, 40)]),
    "m2": (partial(_gibbs, "joint"), [(2000, 200, 10), (300, 333, 6), (130, 1100, 23)]),
    "m1": (partial(_gibbs, "collapsed"), [(2000, 200, 10), (300, 333, 6), (130, 500, 23)]),
    "ep": (propagation, [(256, 300, 31), (2000, 200, 10), (333, 500, 17), (2, 10_000, 31)]),
    "blind": (blind, [(100, 200, 10), (1000, 200, 10), (1, 100_000, 30), (1, 10_000, 30)]),
    "known": (known, [(100, 300), (1000, 300), (2, 3000), (2, 30_000)]),
    "oversampled": (oversampled, [(2, 8192, 32), (2, 8192, 1024)]),
    "corrected_mgml": (_without_peer(lambda _, z: mixture.corrected_mgml(z)), [(100_000, 70), (50, 100_000)]),
    "gl": (_without_peer(lambda _, z: mixture.gl(z)), [(100_000, 70), (50, 100_000)]),
    "student_t": (_without_peer(lambda _, y, g: student_t.fit(y, g.shape[-1])), [(512, 200, 10), (2, 5000, 30)]),
    "hybrid": (_without_peer(lambda keys, y, g: hybrid.fit(keys, y, g.shape[-1])), [(256, 200, 10), (2, 5000, 30)]),
    "direct": (_without_peer(lambda _, y, g: direct.fit(y, g, 0.03, 1.0)), [(16, 200, 10), (1, 3000, 20)]),
    "local_search": (
        _without_peer(lambda _, y, g: gml.local_search(y, jbg.Params(g, *PRIOR))),
        [(256, 200, 10), (2, 5000, 30)],
    ),
    "posterior": (_without_peer(lambda keys, y, g: jbg.posterior(keys, y, g.shape[-1])), [(4, 200, 10), (1, 3000, 20)]),
}
