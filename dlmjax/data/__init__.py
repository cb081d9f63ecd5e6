"""Bias items: readers, splits and prompts."""
