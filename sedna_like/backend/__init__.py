"""Estimators, and the backends that build and run them."""

import lazy_loader

# The names in __init__.pyi are imported on first use.
# A NumPy estimator never loads TensorFlow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
