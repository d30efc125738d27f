"""Statistics and models that are computed exactly from totals over all sites' rows."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so a job loads only its own analysis.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
