"""Every public estimator on sharded input, with and without its mesh set. It needs a process of its own."""

import contextlib

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jbg
from jbg import metrics, mixture
from jbg.estimation import direct, hybrid, stochastic_em, student_t
from jbg.inference import ep, gibbs, gml, kalman

WAVELET = np.array([1.0, -0.5])
PARAMS = jbg.Params(WAVELET, 0.1, 1.0, 0.0, 0.01)
MIXTURE = mixture.Params(0.1, 100.0, 1.0)


def rates(y):
    return MIXTURE._replace(rate=0.1 + 0 * y.sum(-1))


CALLS = {
    "mgml": lambda key, y: mixture.mgml(y),
    "gl": lambda key, y: mixture.gl(y),
    "ml": lambda key, y: mixture.ml(y),
    "corrected_mgml": lambda key, y: mixture.corrected_mgml(y),
    "ml_intervals": lambda key, y: mixture.ml_intervals(y),
    "limits": lambda key, y: (mixture.mgml_limit(rates(y)), mixture.cramer_rao_bound(rates(y))),
    "criteria": lambda key, y: (
        mixture.profile_criterion(y),
        mixture.threshold_criterion(y, 1.0),
        mixture.log_likelihood(y, MIXTURE),
    ),
    "simulate": lambda key, y: (jbg.simulate(key, PARAMS, 9), mixture.sample(key, rates(y), 9)),
    "scores": lambda key, y: metrics.scores(y, y, WAVELET, y, y, WAVELET),
    "kalman": lambda key, y: [call(y, WAVELET, 1.0, 0.1) for call in (kalman.log_likelihood, kalman.smooth)],
    "ep": lambda key, y: ep.posterior(y, PARAMS, 4),
    "gibbs": lambda key, y: gibbs.sample(key, y, PARAMS, 4),
    "gml": lambda key, y: gml.local_search(y, PARAMS),
    "student_t": lambda key, y: student_t.fit(y, 2, steps=2),
    "stochastic_em": lambda key, y: stochastic_em.fit(key, y, PARAMS, stochastic_em.sem(2)),
    "hybrid": lambda key, y: hybrid.fit(key, y, 2, stochastic_em.sem(2), start="random"),
    "direct": lambda key, y: direct.fit(y, WAVELET, 1.0, 0.1),
    "deconvolve": lambda key, y: jbg.deconvolve(key, y, wavelet=WAVELET),
    "learn_wavelet": lambda key, y: jbg.learn_wavelet(key, y, 2, shared=True),
    "posterior": lambda key, y: jbg.posterior(key, y, 2, chains=2, draws=8, warm_up=0)["rate"],
    "study": lambda key, y: jbg.study.run(lambda key: mixture.sample(key, MIXTURE, 3), jax.random.key(0), 5),
}


def check(names, lower_only=()):
    """Results are compared with those of plain input. For `lower_only` it is enough that the program can be built."""
    mesh = jax.make_mesh((2, 2), ("a", "b"))
    keys = jax.random.split(jax.random.key(0), 4)
    traces = np.asarray(jbg.simulate(keys, PARAMS, 40).trace)
    sharded = [
        jax.device_put(value, NamedSharding(mesh, PartitionSpec(*axes)))
        for value, axes in [(keys, "a"), (traces, "ab")]
    ]
    for name in lower_only:
        for context in (contextlib.nullcontext, lambda: jax.set_mesh(mesh)):
            with context():
                jax.jit(CALLS[name]).lower(*sharded)
    for name in names:
        plain = jax.device_get(CALLS[name](keys, traces))
        found = [CALLS[name](*sharded)]
        with jax.set_mesh(mesh):
            found.append(CALLS[name](*sharded))
        for result in found:
            for ours, theirs in zip(jax.tree.leaves(jax.device_get(result)), jax.tree.leaves(plain), strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, err_msg=name)
