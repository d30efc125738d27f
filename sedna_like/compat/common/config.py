"""Sedna's `BaseConfig` and `Context`, through which scripts read environment variables."""

import json
import os
import runpy
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from sedna_like.errors import InputError

__all__ = ["BaseConfig", "Context"]

_DEFAULTS: dict[str, str | None] = {
    "DEVICE_CATEGORY": "CPU",
    "BACKEND_TYPE": "TENSORFLOW",
    "LC_SERVER": "http://127.0.0.1:9100",
    "DATA_PATH_PREFIX": "/home/data",
    "JOB_NAME": "sedna",
    "LOG_LEVEL": "INFO",
    "TRANSMITTER": "ws",
    **dict.fromkeys(("PRETRAINED_MODEL_URL", "AGG_DATA_PATH"), "./"),
    **dict.fromkeys(("NAMESPACE", "WORKER_NAME", "SERVICE_NAME"), ""),
    **dict.fromkeys(("S3_ENDPOINT_URL", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY"), ""),
    **dict.fromkeys(("ORIGINAL_DATASET_URL", "TRAIN_DATASET_URL", "TEST_DATASET_URL")),
    **dict.fromkeys(("MODEL_URL", "MODEL_NAME", "PARAMETERS")),
}


class BaseConfig:
    """Sedna's environment variables as lower-case attributes, read once at import."""

    parameter: ClassVar[dict[str, Any]]
    """The parameters in the environment variable PARAMETERS, given as JSON or as a file's path."""
    _only: ClassVar[Any] = None

    def __new__(cls) -> Self:
        if type(cls._only) is not cls:
            cls._only = super().__new__(cls)
        only: Self = cls._only
        return only

    def get(self, item: str, default: Any = "") -> Any:
        """Return the Sedna setting `item`, such as "model_url", or `default` if it is unknown."""
        return getattr(self, item, default)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Context:
    """Sedna's accessor for environment variables, which reads them afresh at each call."""

    @classmethod
    def get_parameters(cls, param: str, default: Any = None) -> Any:
        """Return the value of the environment variable named `param`, as given or in upper case.

        If the variable is unset or empty, return `default`.
        """
        return os.environ.get(param) or os.environ.get(param.upper()) or default

    @classmethod
    def get_algorithm_from_api(cls, algorithm: str, **param: Any) -> dict[str, Any]:
        """Return an algorithm's name and parameters, as environment variables configure them.

        The variables are <algorithm>_NAME and <algorithm>_PARAMETERS. Keywords override the latter.
        """
        if not (name := cls.get_parameters(f"{algorithm}_NAME")):
            return {}
        text = cls.get_parameters(f"{algorithm}_PARAMETERS", "[]")
        try:
            given = {pair["key"]: pair.get("value", "") for pair in json.loads(text) or ()}
        except (ValueError, TypeError, KeyError):
            raise InputError(
                f"{algorithm.upper()}_PARAMETERS is {text!r}. "
                'Write JSON such as [{"key": "threshold", "value": "0.9"}].'
            ) from None
        return {"method": name, "param": given | param}


def _parameters_in(given: str) -> dict[str, Any]:
    """Parse a dict of parameters from JSON text, or from the path of a .json, .yaml or .py file."""
    try:
        if given.endswith(".py"):
            return {k: v for k, v in runpy.run_path(given).items() if not k.startswith("__")}
        if given.endswith((".yaml", ".yml")):
            import yaml

            return dict(yaml.safe_load(Path(given).read_bytes()) or {})
        return dict(json.loads(Path(given).read_bytes() if given.endswith(".json") else given))
    except Exception as error:
        raise InputError(
            f"Cannot read PARAMETERS: {error}. Give a JSON object, or the path of a .json, .py or "
            ".yaml file. YAML needs: pip install PyYAML"
        ) from error


for _name, _default in _DEFAULTS.items():
    setattr(BaseConfig, _name.lower(), os.environ.get(_name, _default))
BaseConfig.parameter = _parameters_in(os.environ.get("PARAMETERS") or "{}")
