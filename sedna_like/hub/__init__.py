"""A standing federation's centre: the hub that runs many jobs, and the calls that manage them."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so a site never loads the aggregator.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
