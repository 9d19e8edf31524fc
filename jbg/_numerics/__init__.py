"""Checks, convolution, safe arithmetic and roots."""
