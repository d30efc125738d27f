"""The backend for TensorFlow in graph mode."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from sedna_like.backend.base import BackendBase
from sedna_like.backend.estimator import Estimator
from sedna_like.backend.keras.estimator import KerasEstimator
from sedna_like.backend.keras.variables import seeded
from sedna_like.backend.protocol import has_own, instantiate, named, takes_session
from sedna_like.backend.tensorflow import devices
from sedna_like.backend.tensorflow.frozen import FrozenGraph
from sedna_like.backend.tensorflow.graphs import GraphSession, GraphWrapper
from sedna_like.data import Schema
from sedna_like.errors import SetupError


class TensorFlowBase(BackendBase):
    """The base class of `TFBackend` and `KerasBackend`: device settings and an optional session."""

    def __init__(
        self, estimator: Any, fine_tune: bool = True, *, strategy: Any = None, **options: Any
    ) -> None:
        super().__init__(estimator, fine_tune, **options)
        if strategy is not None and self.settings.tpu:
            raise SetupError("Both strategy and tpu are given. Leave out one of the two.")
        if strategy is not None and not hasattr(strategy, "scope"):
            raise SetupError(f"strategy is {strategy!r}. Give a tf.distribute.Strategy.")
        self.strategy = strategy
        """The `tf.distribute.Strategy` in whose scope the estimator runs, or None."""
        self.session_config = devices.session_config(self.settings)
        """The `ConfigProto` for this backend's TF1 session, with the GPU and thread settings."""
        self._session: GraphSession | None = None

    @property
    def graph(self) -> Any:
        """The backend's `tf.Graph`, or None for a model that runs eagerly."""
        return self._session and self._session.graph

    @property
    def sess(self) -> Any:
        """The backend's `tf.compat.v1.Session`, or None for a model that runs eagerly."""
        return self._session and self._session.sess

    def close(self) -> None:
        if self._session:
            self._session.close()

    def model_info(
        self, model: str | Path, relpath: str | Path | None = None, result: Any = None
    ) -> list[dict[str, Any]]:
        """Describe the model file `model` as KubeEdge Sedna does: `format`, `url` and `metrics`.

        For a .pb file, a second entry lists its folder with the format "ckpt".
        """
        entries = super().model_info(model, relpath, result)
        if entries[0]["format"] == "pb":
            # Sedna looks for the checkpoints in a frozen graph's folder.
            folder = entries[0]["url"].rpartition("/")[0] or "."
            entries.append({"format": "ckpt", "url": folder, "metrics": result})
        return entries

    def _open_session(self) -> GraphSession:
        return GraphSession(self.session_config, self.strategy)

    def _adopt(self, session: GraphSession | None) -> None:
        self.close()
        self._session = session


class TFBackend(TensorFlowBase):
    """The TensorFlow 1-style backend, which runs the estimator in its own `graph` and `sess`.

    The estimator builds its model in its constructor or in `build()`. Both are passed whichever of
    `sess`, `graph` and `schema` they have parameters for. If the estimator is None, the backend can
    only load a frozen .pb graph and predict with it.

    Args:
        options: Those of `BackendBase`, and `strategy`: a `tf.distribute.Strategy` in whose scope
            the graph is built. The estimator calls `strategy.run` itself.
    """

    framework = "tensorflow"

    def __init__(self, estimator: Any, fine_tune: bool = True, **options: Any) -> None:
        super().__init__(estimator, fine_tune, **options)
        if self.settings.tpu:
            devices.warn_of_no_tpu(self.settings.tpu, "only KerasBackend runs on a TPU.")
        self._session: GraphSession = self._open_session()
        self._is_used = False

    @classmethod
    def supports(cls, estimator: Any) -> bool:
        """Return whether the estimator's constructor or `build()` has a `sess` parameter."""
        return takes_session(estimator)

    def scope(self) -> AbstractContextManager[Any]:
        return self._session.entered()

    def construct(self, recipe: Any, schema: Schema, seed: int) -> Any:
        if self._is_used:
            self._adopt(self._open_session())
        self._is_used = True
        offered = {"schema": schema, "sess": self.sess, "graph": self.graph}
        with seeded(seed), self._session.building(seed):
            estimator = instantiate(recipe, **offered)
            if isinstance(estimator, KerasEstimator | keras.Model):
                raise SetupError(
                    f"{type(estimator).__name__} is Keras 3, which cannot be trained in a graph. "
                    "Use KerasBackend."
                )
            if isinstance(estimator, Estimator):
                estimator.schema = schema
            if build := getattr(estimator, "build", None):
                build(**named(build, offered))
        return estimator

    def defaults_for(self, estimator: Any) -> Any:
        if estimator is None:
            return FrozenGraph(self._open_session, self._adopt)
        has_own_session = any(session is not self.sess for session in sessions_of(estimator))
        weights = self._session.model_variables()
        if weights and not has_own_session:
            return GraphWrapper(self._session, estimator, weights)
        if has_own(estimator, "get_weights") or has_own(estimator, "load"):
            return None
        problem = (
            "runs a session of its own" if has_own_session else "made no variables in its graph"
        )
        raise SetupError(
            f"The backend cannot reach the weights of {type(estimator).__name__}, which {problem}. "
            "Pass its class, take `sess` in its constructor, and make no Graph or Session. "
            "Or define get_weights() and set_weights()."
        )


def sessions_of(estimator: Any) -> list[Any]:
    held = getattr(estimator, "__dict__", {}).values()
    return [value for value in held if isinstance(value, tf.compat.v1.Session)]
