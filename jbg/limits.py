"""Sizes past which jbg refuses a job rather than run for days."""

MOST_TAPS = 1024
MOST_SAMPLES = 10**7
