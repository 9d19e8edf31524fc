"""What happened to one replicate."""

from enum import IntEnum
from typing import Any

_FIRST_FAILURE = 10


class Status(IntEnum):
    """0 when all is well. Below 10 the result is finite and usable; from 10 on there is none."""

    OK = 0
    NO_SPIKES = 1
    BOUNDARY = 2
    DISAGREEMENT = 3
    PRECISION_LIMITED = 4
    POOR_FIT = 5
    UNSETTLED = 6

    NOT_FINITE = 10
    CONSTANT = 11
    TOO_FEW_SAMPLES = 12
    BAD_PARAMETERS = 13
    NO_ESTIMATE = 14
    ILL_CONDITIONED = 15
    NOT_CONVERGED = 16

    @property
    def message(self) -> str:
        """What the status means, and what to do about it."""
        return _MESSAGES[self]


def failed(status: Any) -> Any:
    """True where a status, or an array of them, is a failure rather than advice."""
    return status >= _FIRST_FAILURE


_MESSAGES = {
    Status.OK: "all is well",
    Status.NO_SPIKES: "no evidence of spikes: noise, and any dense background, explain the data",
    Status.BOUNDARY: "the estimate lies on the edge of the parameter space",
    Status.DISAGREEMENT: "starts or chains disagree; raise the effort, or give more data",
    Status.PRECISION_LIMITED: "the noise variance was raised to what float32 resolves; use float64",
    Status.POOR_FIT: (
        "the model does not describe this trace; check a given wavelet's direction and sample rate, or let jbg "
        "estimate one, with a longer wavelet length"
    ),
    Status.UNSETTLED: "the last steps still moved, so the result is rough in places; raise the steps, or use a sampler",
    Status.NOT_FINITE: "the data hold values that are not finite",
    Status.CONSTANT: "the data are constant, so there is nothing to estimate",
    Status.TOO_FEW_SAMPLES: "too few samples are observed",
    Status.BAD_PARAMETERS: "a parameter is not finite, or outside its range",
    Status.NO_ESTIMATE: "this estimator does not exist for these data",
    Status.ILL_CONDITIONED: "the estimate is too sensitive to the data to be used",
    Status.NOT_CONVERGED: "the iteration did not reach a maximum",
}
