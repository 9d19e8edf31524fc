"""Sizes past which jbg refuses a job rather than run for days."""

MOST_TAPS = 1024
MOST_SAMPLES = 10**7
MOST_ORDER = 8  # of the noise's autoregression
