"""Joint inference: a small model on the edge, and a large one in the cloud for uncertain inputs."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so `predict --model` loads no gRPC.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
