"""Federated learning between edge sites and the cloud."""

import lazy_loader

# The names in __init__.pyi are imported on first use.
# TensorFlow takes seconds to import, and an aggregator never needs it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
