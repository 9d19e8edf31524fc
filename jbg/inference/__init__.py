"""Inference with the parameters given: Kalman filter and smoother, Gibbs samplers, and support search."""

from jbg.inference import gibbs, gml, kalman

__all__ = ["gibbs", "gml", "kalman"]
