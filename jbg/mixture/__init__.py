"""Champagnat and Idier (1994): z = spike + noise, a mixture of two zero-mean Gaussians.

Samples are on the last axis of `z`. Leading axes of data and parameters broadcast, and everything works
under `jit`, `vmap` and `grad`.
"""

from jbg.mixture.correction import Corrected, corrected_mgml, invert_limit
from jbg.mixture.criteria import criterion, log_likelihood, profile_criterion, threshold_criterion
from jbg.mixture.generalized import gl, mgml
from jbg.mixture.information import cramer_rao_bound, fisher_information
from jbg.mixture.intervals import Intervals, ml_intervals
from jbg.mixture.likelihood import MLEstimate, ml
from jbg.mixture.limits import gl_limit, limit_criterion, limit_minima, mgml_limit
from jbg.mixture.model import Classified, Estimate, Params, sample

__all__ = [
    "Classified",
    "Corrected",
    "Estimate",
    "Intervals",
    "MLEstimate",
    "Params",
    "corrected_mgml",
    "cramer_rao_bound",
    "criterion",
    "fisher_information",
    "gl",
    "gl_limit",
    "invert_limit",
    "limit_criterion",
    "limit_minima",
    "log_likelihood",
    "mgml",
    "mgml_limit",
    "ml",
    "ml_intervals",
    "profile_criterion",
    "sample",
    "threshold_criterion",
]
