from .base import BackendBase as BackendBase
from .estimator import Estimator as Estimator
from .keras.backend import KerasBackend as KerasBackend
from .keras.cloning import clone_and_build_model as clone_and_build_model
from .keras.cloning import (
    in_place_subclassed_model_state_restoration as in_place_subclassed_model_state_restoration,
)
from .keras.estimator import KerasEstimator as KerasEstimator
from .tensorflow.backend import TFBackend as TFBackend
from .torch.backend import TorchBackend as TorchBackend
from .torch.estimator import TorchEstimator as TorchEstimator
