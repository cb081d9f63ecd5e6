"""Intervals and tests for scores, from counts per cell and cluster."""
