"""Sizes past which jbg refuses a job rather than run for days."""

MOST_TAPS = 1024
MOST_SAMPLES = 10**7
MOST_EFFORT = 100
MOST_MISSING = 5 * 10**6  # samples that the gaps in a file's axis leave out, over all its traces
MOST_INFLATION = 400 * 10**6  # bytes that an archive gains when it is unpacked
MOST_ORDER = 8  # of the noise's autoregression
