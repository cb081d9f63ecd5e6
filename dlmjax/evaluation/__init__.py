"""Sweeps over a grid of samplers, their stored results and their scores."""
