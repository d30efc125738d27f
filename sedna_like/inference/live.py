"""A model that follows an alias, and is swapped while it serves."""

import logging
import threading
from pathlib import Path
from typing import Any, Self

import numpy as np

from sedna_like.backend.signatures import is_unbuilt
from sedna_like.data import Schema
from sedna_like.errors import InputError, SednaLikeError, UnavailableError, blamed_on
from sedna_like.inference.cache import ModelCache
from sedna_like.inference.fitness import Trial, check_fit, first_trial
from sedna_like.inference.shared_models import SharedModels
from sedna_like.models import Model, ModelStore, ModelVersion
from sedna_like.models.formats import load_model
from sedna_like.models.records import Reference
from sedna_like.monitoring import show_progress
from sedna_like.settings import DEFAULT_POLL_SECONDS, check_seconds
from sedna_like.transport.endpoints import Dialer
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

START_SECONDS = 3.0
"""How long a start with a cached model waits for news of a later one."""


class LiveModel:
    """Predicts with whichever version `reference` names, such as "watch@production".

    A new version is loaded and tried beside the old one, which serves until then, and for good if
    the new one is damaged or does not fit.

    Args:
        models: The model store. Or else:
        cloud: HOST:PORT of a `sedna-like serve` that shares the model.
        estimator: The class that the weights are for, if the stored format needs one.
        cache_dir: A folder for the last good version, from which a start needs no link.
        poll_every: Seconds between looks at the alias.
    """

    def __init__(
        self,
        reference: str,
        *,
        models: str | Path | None = None,
        cloud: str | None = None,
        estimator: Any = None,
        cache_dir: str | Path | None = None,
        poll_every: float = DEFAULT_POLL_SECONDS,
        tls_dir: str | Path | None = None,
        insecure: bool = False,
    ) -> None:
        show_progress()
        check_seconds(poll_every, "poll_every")
        if estimator is not None and not is_unbuilt(estimator):
            raise InputError(
                "A new version cannot be loaded into an estimator while it serves. "
                "Give its class, or a function that makes one."
            )
        self._source: ModelStore | SharedModels
        if cloud is not None and models is None:
            self._source = SharedModels(Dialer(cloud, tls_dir, insecure))
        elif models is not None and cloud is None:
            self._source = ModelStore(models)
        else:
            raise InputError(f"Where is {reference}? Give either models or cloud.")
        self._reference = Reference.parse(reference)
        self._recipe = estimator
        self._cache = None if cache_dir is None else ModelCache(cache_dir, self._reference)
        self._model: Model | None = None
        self._trial: Trial | None = None
        self._refused: ModelVersion | None = None
        self._complaint = ""
        self._refreshing = threading.Lock()
        self._looked, self._closed = threading.Event(), threading.Event()
        if not self._start_from_cache():
            self._update()
            self._looked.set()
        threading.Thread(target=self._follow, args=(poll_every,), daemon=True).start()
        self._looked.wait(START_SECONDS)

    @property
    def version(self) -> ModelVersion:
        assert self._model and self._model.version
        return self._model.version

    @property
    def schema(self) -> Schema:
        assert self._model
        return self._model.schema

    def predict(self, rows: Any) -> Array:
        assert self._model
        # Read once: a swap replaces the attribute, and never touches the model that is in use.
        model = self._model
        output = model.predict(rows)
        if self._trial is None and isinstance(rows, np.ndarray) and output.ndim and len(output):
            self._trial = Trial(np.array(model.schema.transform(rows[:1])), output[:1].copy())
        return output

    def refresh(self) -> None:
        """Look at the alias now. A failure is logged, and the model in use serves on."""
        try:
            with self._refreshing:
                self._update()
            self._complaint = ""
        except (SednaLikeError, OSError, MemoryError) as error:
            if str(error) != self._complaint:
                logger.warning("%s Still serving %s.", error, self.version)
            self._complaint = str(error)

    def close(self) -> None:
        """Stop following the alias."""
        self._closed.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _follow(self, poll_every: float) -> None:
        while not self._closed.wait(poll_every if self._looked.is_set() else 0):
            self.refresh()
            self._looked.set()

    def _start_from_cache(self) -> bool:
        try:
            if self._cache and (cached := self._cache.read()):
                self._adopt(*cached)
        except SednaLikeError as error:
            logger.warning("The cached model is of no use: %s", error)
        return self._model is not None

    def _update(self) -> None:
        version = self._source.resolve(str(self._reference))
        if self._model and version == self._model.version:
            self._refused = None
            return
        if version == self._refused:
            return
        try:
            content = self._source.read(version)
            self._adopt(version, content)
        except UnavailableError:
            raise
        except SednaLikeError:
            # Or a thin link would carry the same bad file at every poll.
            self._refused = version
            raise
        self._refused = None
        if self._cache:
            self._cache.write(version, content)

    def _adopt(self, version: ModelVersion, content: bytes) -> None:
        with blamed_on("The estimator", f"when {version} was tried"):
            model = load_model(version, content, self._recipe)
            if self._model:
                check_fit(model, self._model.schema, self._trial)
            self._trial = self._trial or first_trial(model)
        self._model = model
        logger.info("%s is now version %d.", self._reference, version.number)


def version_number(model: Model | LiveModel | None) -> int:
    return model.version.number if model and model.version else 0
