"""Sampler settings, remasking rules and schedules, and the engine that runs them."""
