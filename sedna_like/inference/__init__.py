"""Joint inference: a small model on the edge, and a large one in the cloud for the hard rows."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sedna_like.inference.joint import JointInference, Prediction
    from sedna_like.inference.live import LiveModel
    from sedna_like.inference.miners import ConfidenceMiner, EntropyMiner
    from sedna_like.inference.server import InferenceServer

__all__ = [
    "ConfidenceMiner",
    "EntropyMiner",
    "InferenceServer",
    "JointInference",
    "LiveModel",
    "Prediction",
]

# Imported on first use, so that the command can read the settings without NumPy or gRPC.
_HOMES = {
    "ConfidenceMiner": "miners",
    "EntropyMiner": "miners",
    "InferenceServer": "server",
    "JointInference": "joint",
    "LiveModel": "live",
    "Prediction": "joint",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
