"""Sedna's `IncrementalLearning` job class, which retrains, evaluates and serves a model."""

import json
import math
import re
import threading
import time
from copy import deepcopy
from pathlib import Path
from typing import Any

from sedna_like.backend.base import check_save_path
from sedna_like.backend.protocol import accepted, named
from sedna_like.compat.backend.base import require_model
from sedna_like.compat.common.file_ops import is_file
from sedna_like.compat.core.base import MiningJob, PostProcess, callback
from sedna_like.compat.environment import variable
from sedna_like.errors import InputError
from sedna_like.storage.store import open_store, split_location

__all__ = ["IncrementalLearning"]

_CHECKPOINT_LIST = "checkpoint"
_CHECKPOINT_FILE = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")


class IncrementalLearning(MiningJob):
    """A Sedna-compatible job that retrains, evaluates or serves a model."""

    def __init__(self, estimator: Any, hard_example_mining: dict[str, Any] | None = None) -> None:
        super().__init__(estimator, hard_example_mining)
        self._predicting = threading.Lock()
        self._polled_at = -math.inf
        self._update_time: object = None

    def train(
        self, train_data: Any, valid_data: Any = None, post_process: PostProcess = None, **kw: Any
    ) -> Any:
        """Fine-tune the model that the environment variable BASE_MODEL_URL names, and save it.

        The new model goes to `model_path`. Return the backend that wraps the trained estimator.
        """
        finish = callback(post_process)
        check_save_path(self.estimator, self.model_path)
        has_checkpoints = self._hand_over_checkpoints()
        try:
            self._start_from("BASE_MODEL_URL")
        except Exception as error:  # A load() that reads frozen graphs may raise anything.
            if not has_checkpoints:
                raise
            self.log.warning("load() failed, so train() has only the checkpoints: %r", error)
        self.estimator.train(train_data, valid_data, **kw)
        self.estimator.save(self.model_path)
        return finish(self.estimator)

    def evaluate(self, data: Any, post_process: PostProcess = None, **kw: Any) -> list[Any]:
        """Evaluate each model in MODEL_URLS on `data`, and return its format, url and metrics."""
        process, backend, reports = callback(post_process), self.estimator, []
        evaluate = getattr(backend.estimator, "evaluate", None)
        loads_itself = evaluate and named(evaluate, {"model_path": None})
        is_told_the_model = evaluate and accepted(evaluate, {"model_path": None})
        urls = list(filter(None, self.get_parameters("MODEL_URLS", self.model_path).split(";")))
        # An estimator without load() may read MODEL_URL by itself, but knows of no other model.
        unread = [url for url in urls if url != self.model_path and not backend._can_load(url)]
        if unread and not is_told_the_model:
            raise InputError(
                f"The estimator has no load(), so {unread[0]} in MODEL_URLS would get the metrics "
                "of another model. Define load(path), or give evaluate() the parameter model_path."
            )
        for url in urls:
            if loads_itself:
                require_model(url)
                backend.has_load = True
            else:
                backend.load(url)
            metrics = process(backend.evaluate(data, **kw | {"model_path": url}))
            reports.append(backend.model_info(url, self.config.data_path_prefix, metrics)[0])
        return reports

    def inference(
        self, data: Any = None, post_process: PostProcess = None, **kw: Any
    ) -> tuple[Any, Any, bool]:
        """Predict, and return (raw result, post-processed result, whether it is uncertain)."""
        # No call may see a model that is half loaded.
        with self._predicting:
            self._load_once()
            if self.get_parameters("MODEL_HOT_UPDATE", "").lower() == "true":
                self._follow_updates()
            raw = self.estimator.predict(data, **kw)
        processed = callback(post_process)(deepcopy(raw))
        return raw, processed, bool(self.hard_example_mining_algorithm(processed))

    def _hand_over_checkpoints(self) -> bool:
        """Copy TensorFlow 1 checkpoint files from BASE_MODEL_URL to the new model's folder.

        A script that manages its own TensorFlow session looks in that folder for weights to resume
        from. Return whether the script is of that kind and the base model has checkpoint files.
        """
        base, backend = self.get_parameters("BASE_MODEL_URL", "./"), self.estimator
        if base == "./" or not backend._runs_own_session():
            return False
        if hasattr(backend.estimator, "load_weights"):
            return False
        source = split_location(base)[0] if is_file(base) else open_store(base)
        target, _ = split_location(self.model_path)
        if source.read(_CHECKPOINT_LIST) is None:
            return False
        if target.read(_CHECKPOINT_LIST) is None:
            files = [key for key in source.keys("") if _CHECKPOINT_FILE.search(key)]
            # The list comes last, since it says that the rest are there.
            for key in (*files, _CHECKPOINT_LIST):
                if (content := source.read(key)) is not None:
                    target.put(key, [content.data])
            self.log.info("Copied the checkpoints of %s, for train() to resume from.", base)
        return True

    def _follow_updates(self) -> None:
        if time.monotonic() < self._polled_at + variable("MODEL_POLL_PERIOD_SECONDS", float, 60):
            return
        self._polled_at = time.monotonic()
        path = Path(self.get_parameters("MODEL_HOT_UPDATE_CONFIG", ""))
        if not path.is_file():
            return
        try:
            wanted = json.loads(path.read_bytes())["model_config"]
            if wanted["model_update_time"] != self._update_time:
                if not self.estimator._can_load(wanted["model_path"]):
                    raise InputError("The estimator has no load(). Define load(path).")
                self.estimator.load(wanted["model_path"])
                self._update_time = wanted["model_update_time"]
                self.log.info("Now predicting with %s.", wanted["model_path"])
        except Exception as error:  # The script's own load() may raise anything.
            self.log.warning("The update in %s failed, so the old model serves: %r", path, error)
