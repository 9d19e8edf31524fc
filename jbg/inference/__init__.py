"""Inference with the parameters given: Kalman filter and smoother, Gibbs samplers, EP and support search."""

from jbg.inference import ep, gibbs, gml, kalman

__all__ = ["ep", "gibbs", "gml", "kalman"]
