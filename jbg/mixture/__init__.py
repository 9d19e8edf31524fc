"""Champagnat and Idier (1994): z = spike + noise, a mixture of two zero-mean Gaussians.

Samples are on the last axis of `z`. Leading axes of data and parameters broadcast, and everything works
under `jit`, `vmap` and `grad`.
"""

from jbg.mixture.correction import corrected_mgml, invert_limit
from jbg.mixture.criteria import criterion, log_likelihood, profile_criterion, threshold_criterion
from jbg.mixture.generalized import gl, mgml
from jbg.mixture.likelihood import MLEstimate, ml
from jbg.mixture.limits import gl_limit, limit_criterion, limit_minima, mgml_limit
from jbg.mixture.model import Classified, Estimate, Params, sample

__all__ = [
    "Classified",
    "Estimate",
    "MLEstimate",
    "Params",
    "corrected_mgml",
    "criterion",
    "gl",
    "gl_limit",
    "invert_limit",
    "limit_criterion",
    "limit_minima",
    "log_likelihood",
    "mgml",
    "mgml_limit",
    "ml",
    "profile_criterion",
    "sample",
    "threshold_criterion",
]
