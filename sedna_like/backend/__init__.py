"""Estimators (a model with its training code), and the backends that build and run them."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so a NumPy estimator loads no framework.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
