"""Equations (2) and (3) in general state-space packages. Each takes one trace, and gives its log likelihood,
or with `smooth` the posterior mean of its last n sites."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def dynamax(smooth: bool, trace: Array, *model: Array) -> Array:
    from dynamax.linear_gaussian_ssm import inference

    if smooth:
        return inference.lgssm_smoother(_dynamax_params(*model), trace[:, None]).smoothed_means[:, 0]
    return inference.lgssm_filter(_dynamax_params(*model), trace[:, None]).marginal_loglik


def dynamax_parallel(smooth: bool, trace: Array, *model: Array) -> Array:
    """By an associative scan."""
    from dynamax.linear_gaussian_ssm import parallel_inference

    params = _dynamax_params(*model)
    with jax.default_matmul_precision("highest"):
        if smooth:
            return parallel_inference.lgssm_smoother(params, trace[:, None]).smoothed_means[:, 0]
        return parallel_inference.lgssm_filter(params, trace[:, None]).marginal_loglik


def _dynamax_params(wavelet: Array, variances: Array, noise_var: Array) -> Any:
    from dynamax.linear_gaussian_ssm import inference

    taps = len(wavelet)
    entering = variances[taps - 1 :][:, None, None] * jnp.zeros((taps, taps)).at[0, 0].set(1)
    first = jnp.diag(variances[:taps][::-1])
    return inference.make_lgssm_params(
        jnp.zeros(taps), first, jnp.eye(taps, k=-1), entering, wavelet[None], noise_var[None, None]
    )


def cuthbert(smooth: bool, trace: Array, wavelet: Array, variances: Array, noise_var: Array) -> Array:
    import cuthbert
    from cuthbert.gaussian import kalman

    taps = len(wavelet)

    def dynamics(k: Array) -> tuple:
        return (
            jnp.eye(taps, k=-1),
            jnp.zeros(taps),
            jnp.zeros((taps, taps)).at[0, 0].set(jnp.sqrt(variances[k + taps - 1])),
        )

    def observation(k: Array) -> tuple:
        return wavelet[None], jnp.zeros(1), jnp.sqrt(noise_var)[None, None], trace[k][None]

    before = jnp.diag(jnp.sqrt(jnp.append(variances[: taps - 1][::-1], 1)))
    kalman_filter = kalman.build_filter(jnp.zeros(taps), before, dynamics, observation)
    states = cuthbert.filter(kalman_filter, jnp.arange(len(trace)), kalman_filter.init_prepare())
    if smooth:
        return cuthbert.smoother(kalman.build_smoother(dynamics), states).mean[1:, 0]
    return states.log_normalizing_constant[-1]


def statsmodels(smooth: bool, *args: Array) -> np.ndarray:
    from statsmodels.tsa.statespace.kalman_smoother import SMOOTHER_STATE, SMOOTHER_STATE_COV, KalmanSmoother

    trace, wavelet, variances, noise_var = (np.asarray(arg, float) for arg in jax.device_get(args))
    taps = len(wavelet)
    model = KalmanSmoother(1, taps, 1)
    model.bind(trace[None].copy(order="F"))
    model["design"], model["obs_cov"] = wavelet[None], noise_var.reshape(1, 1)
    model["transition"], model["selection"] = np.eye(taps, k=-1), np.eye(taps, 1)
    model["state_cov"] = np.append(variances[taps:], 0)[None, None]
    model.initialize_known(np.zeros(taps), np.diag(variances[:taps][::-1]))
    return model.smooth(SMOOTHER_STATE | SMOOTHER_STATE_COV).smoothed_state[0] if smooth else np.array(model.loglike())
