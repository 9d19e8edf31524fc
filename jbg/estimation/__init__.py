"""Learning the parameters: the paper's Student-t EM, stochastic EM and hybrid, and the blind search."""

from jbg.estimation import direct, hybrid, stochastic_em, student_t

__all__ = ["direct", "hybrid", "stochastic_em", "student_t"]
