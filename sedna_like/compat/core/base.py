"""The base classes of Sedna's jobs."""

from collections.abc import Callable
from typing import Any

from sedna_like.backend.protocol import accepted
from sedna_like.compat.algorithms.hard_example_mining import EdgeOnlyFilter
from sedna_like.compat.backend import set_backend
from sedna_like.compat.common.class_factory import ClassFactory, ClassType
from sedna_like.compat.common.config import BaseConfig, Context
from sedna_like.compat.common.file_ops import FileOps, is_file
from sedna_like.compat.common.log import LOGGER
from sedna_like.errors import InputError

__all__ = ["JobBase"]

PostProcess = Callable[[Any], Any] | str | None


class JobBase:
    """The base class of the Sedna-compatible jobs, such as `FederatedLearning`.

    It provides the environment's settings as `config`, a logger as `log`, and the user's estimator,
    wrapped in a backend, as `estimator`.
    """

    log = LOGGER

    def __init__(self, estimator: Any) -> None:
        if estimator is None:
            raise InputError(f"{type(self).__name__} has no estimator. Give it a class or object.")
        self.config = BaseConfig()
        self.estimator = set_backend(estimator)

    def get_parameters(self, param: str, default: Any = None) -> Any:
        """Return the environment variable `param`, or `default` if it is unset or empty.

        The name is tried as given, and then in upper case.
        """
        return Context.get_parameters(param, default)

    @property
    def model_path(self) -> str:
        """The path at which the job saves and loads its model, taken from environment variables.

        It is MODEL_URL if that names an existing file. Otherwise it is MODEL_PATH if that is set,
        or else the file MODEL_NAME in the folder MODEL_URL.
        """
        url: str = self.get_parameters("MODEL_URL", "")
        if not self._loads_files or (url and is_file(url)):
            return url
        given: str | None = self.get_parameters("model_path")
        return given or FileOps.join_path(url, self.estimator.model_name)

    @property
    def _loads_files(self) -> bool:
        return bool(self.get_parameters("MODEL_LOAD_MODE", "file") == "file")

    def _load_once(self) -> None:
        backend = self.estimator
        if backend.has_load:
            return
        if self._loads_files:
            backend.load(self.model_path)
        elif load := getattr(backend.estimator, "load", None):
            # MODEL_URL is then a name that only the estimator understands.
            with backend.scope():
                load(**accepted(load, {"model_url": self.model_path}))
        backend.has_load = True

    def _start_from(self, variable: str) -> None:
        # "./" is Sedna's way to say that there is no such model.
        if (url := self.get_parameters(variable, "./")) != "./":
            self.estimator.load_weights(url)


class MiningJob(JobBase):
    """The base of Sedna jobs that use a filter to pick out uncertain predictions (hard examples).

    The argument `hard_example_mining` chooses the filter, as {"method": its registered name,
    "param": its keyword arguments}. By default, the environment variable HEM_NAME names it.
    """

    def __init__(self, estimator: Any, hard_example_mining: dict[str, Any] | None = None) -> None:
        super().__init__(estimator)
        choice = hard_example_mining or self.get_hem_algorithm_from_config()
        kind = (
            ClassFactory.get_cls(ClassType.HEM, choice.get("method")) if choice else EdgeOnlyFilter
        )
        self.hard_example_mining_algorithm = kind(**choice.get("param") or {})

    @classmethod
    def get_hem_algorithm_from_config(cls, **param: Any) -> dict[str, Any]:
        """Return the hard-example filter's name and parameters from HEM_NAME and HEM_PARAMETERS.

        Keywords override the parameters in that environment variable.
        """
        return Context.get_algorithm_from_api("HEM", **param)


def callback(post_process: PostProcess) -> Callable[[Any], Any]:
    if isinstance(post_process, str):
        post_process = ClassFactory.get_cls(ClassType.CALLBACK, post_process)
    return post_process if callable(post_process) else lambda result: result
