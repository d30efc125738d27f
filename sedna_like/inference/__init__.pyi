from .client import InferenceClient as InferenceClient
from .joint import JointInference as JointInference
from .joint import Prediction as Prediction
from .live import LiveModel as LiveModel
from .miners import ConfidenceMiner as ConfidenceMiner
from .miners import EntropyMiner as EntropyMiner
from .server import InferenceServer as InferenceServer
