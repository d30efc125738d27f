"""Joint inference: a small model on the edge, and a large one in the cloud for uncertain inputs."""

from sedna_like.inference.client import InferenceClient
from sedna_like.inference.joint import JointInference, Prediction
from sedna_like.inference.live import LiveModel
from sedna_like.inference.miners import ConfidenceMiner, EntropyMiner
from sedna_like.inference.server import InferenceServer

__all__ = [
    "ConfidenceMiner",
    "EntropyMiner",
    "InferenceClient",
    "InferenceServer",
    "JointInference",
    "LiveModel",
    "Prediction",
]
