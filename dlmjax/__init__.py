"""Measure and reduce the sampling-dependent bias of masked diffusion language models."""

import lazy_loader

__version__ = "0.2.0"

# The public names are in __init__.pyi. They load on first use, so `--help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
