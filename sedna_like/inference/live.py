"""A model that follows an alias, and is swapped while it serves."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from sedna_like.backend.signatures import is_unbuilt
from sedna_like.data import Schema
from sedna_like.errors import InputError, SednaLikeError, UnavailableError, blamed_on, printable
from sedna_like.inference.cache import ModelCache
from sedna_like.inference.smoke_test import Trial, check_fit, check_schema, check_sound, first_trial
from sedna_like.inference.sources import ResolvedVersion, SharedModels, StoredModels
from sedna_like.models import Model, ModelVersion
from sedna_like.models.formats import load_model
from sedna_like.models.model import as_model
from sedna_like.models.records import Reference
from sedna_like.monitoring import show_progress
from sedna_like.settings.checks import check_name, check_seconds
from sedna_like.settings.peers import DEFAULT_POLL_SECONDS
from sedna_like.transport.endpoints import Dialer
from sedna_like.transport.v1 import inference_pb2 as pb
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

START_SECONDS = 3.0
"""How long a start with a cached model waits for news of a later one."""
REFUSAL_SECONDS = 600.0
"""How long a refused version is left alone. It must not be loaded at every poll, but the cause
may pass: a file is restored, a key renewed, memory freed."""

_Check = Callable[[Model, Trial], None]


class LiveModel:
    """Predicts with whichever version `reference` names, such as "watch@production".

    A new version is loaded and tried beside the old one, which serves until then, and goes on
    serving if the new one is damaged or does not fit. Only a version that was rolled back makes
    way for one that does not fit. The constructor loads the first version, and a thread follows
    the alias until `close()`.

    Args:
        reference: NAME@ALIAS, NAME for the latest version, or NAME@NUMBER.
        models: The model store: a folder, file:// or s3://bucket/prefix. Give this or `cloud`.
        cloud: HOST:PORT of a `sedna-like serve` that shares the model.
        estimator: The class that the weights are for, if the stored format needs one.
        cache_dir: A folder for the last good version, from which a start needs no link.
        poll_every: Seconds between looks at the alias.
        timeout: Seconds for which a look at the alias waits for `cloud`. A download has no limit.
        name: What `sedna-like status --server` calls this device. By default, the name in its
            certificate, or else the host name.
        tls_dir: A folder with ca.crt, tls.crt and tls.key, for mutual TLS with `cloud`.
        insecure: Allow plaintext beyond this machine.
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
        timeout: float = 20.0,
        name: str | None = None,
        tls_dir: str | Path | None = None,
        insecure: bool = False,
    ) -> None:
        show_progress()
        check_seconds(poll_every, "poll_every")
        check_seconds(timeout, "timeout")
        if name is not None:
            check_name(name, "device")
        self._name = name
        self._own_name = device_name(self, tls_dir)
        if estimator is not None and not is_unbuilt(estimator):
            raise InputError(
                "A new version cannot be loaded into an estimator while it serves. "
                "Give its class, or a function that makes one."
            )
        self._source: StoredModels | SharedModels
        if cloud is not None and models is None:
            self._source = SharedModels(Dialer(cloud, tls_dir, insecure), timeout)
        elif models is not None and cloud is None:
            self._source = StoredModels(models)
        else:
            raise InputError(f"Where is {reference}? Give either models or cloud.")
        self._reference = Reference.parse(reference)
        self._recipe = estimator
        self._cache = None if cache_dir is None else ModelCache(cache_dir, self._reference)
        self._trial: Trial | None = None
        self._refused: tuple[ResolvedVersion, float, str] | None = None
        """What was refused, when, and why."""
        self._fetched: tuple[ModelVersion, bytes] | None = None
        """What does not serve yet. It is kept, so that a thin link carries it only once."""
        self._uncached: tuple[ModelVersion, bytes] | None = None
        self._complaint = ""
        self._refreshing = threading.Lock()
        self._closed, looked = threading.Event(), threading.Event()
        if cached := self._from_cache():
            self._model = cached
        else:
            try:
                self._adopt(self._look_up(0).version, None)
                self._fill_cache()
            except BaseException:
                self._source.hang_up()
                raise
            self._report()
            looked.set()
        threading.Thread(target=self._follow, args=(poll_every, looked), daemon=True).start()
        looked.wait(START_SECONDS)

    @property
    def version(self) -> ModelVersion:
        """The version that serves now."""
        version = self._model.version
        assert version is not None
        return version

    @property
    def schema(self) -> Schema:
        """That version's columns, classes and scaling."""
        return self._model.schema

    def predict(self, rows: Any) -> Array:
        """Return one version's outputs for `rows` as they were measured: its scaling is applied."""
        # Read once: a swap replaces the attribute, and never touches the model that is in use.
        return self._predict_with(self._model, rows)

    def _predict_with(self, model: Model, rows: Any) -> Array:
        if self._trial is not None or not isinstance(rows, np.ndarray) or not rows.ndim:
            return _output_of(model, rows)
        row = np.array(model.schema.transform(rows[:1]))
        output = _output_of(model, rows)
        if output.ndim and len(output) and model is self._model:
            self._trial = Trial(row, output[:1].copy())
        return output

    def refresh(self) -> None:
        """Look at the alias now. A failure is logged, and the model in use serves on."""
        try:
            with self._refreshing:
                self._update()
                self._fill_cache()
            self._complaint = ""
        except (SednaLikeError, OSError, MemoryError) as error:
            if str(error) != self._complaint:
                logger.warning("%s Still serving %s.", error, self.version)
            self._complaint = str(error)

    def close(self) -> None:
        """Stop following the alias. The version in use still predicts."""
        self._closed.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _follow(self, poll_every: float, looked: threading.Event) -> None:
        while not self._closed.wait(poll_every if looked.is_set() else 0):
            self.refresh()
            looked.set()
        self._source.hang_up()

    def _from_cache(self) -> Model | None:
        try:
            if self._cache and (cached := self._cache.read()):
                return self._tried(*cached, None)
        except SednaLikeError as error:
            logger.warning("The cached model is of no use: %s", error)
        return None

    def _fill_cache(self) -> None:
        """A write that fails is repeated at each poll, or a restart would go back a version."""
        if self._cache and self._uncached:
            self._cache.write(*self._uncached)
        self._uncached = None

    def _look_up(self, serving: int) -> ResolvedVersion:
        refusal = self._refused[2] if self._refused else ""
        device = pb.Device(
            name=self._own_name, model=self._reference.name, version=serving, refusal=refusal
        )
        return self._source.look_up(str(self._reference), device)

    def _report(self) -> None:
        """Tell the cloud what has changed. If that fails, the next poll does it."""
        if isinstance(self._source, SharedModels):
            with suppress(SednaLikeError):
                self._look_up(self.version.number)

    def _update(self) -> None:
        resolved = self._look_up(self.version.number)
        if self._refused:
            refused, refused_at, _ = self._refused
            if resolved == refused and time.monotonic() < refused_at + REFUSAL_SECONDS:
                return
        elif resolved.version == self.version:
            return
        self._refused = None
        try:
            if resolved.version == self.version:
                self._fetched = None
            elif not resolved.is_rollback:
                check_schema(resolved.version, self.schema)
                self._adopt(resolved.version, check_fit)
            else:
                # The callers of a version that was rolled back are no standard to judge by.
                is_later = resolved.version.number > self.version.number
                self._adopt(resolved.version, check_sound if is_later else None)
        except SednaLikeError as error:
            if not isinstance(error, UnavailableError):
                self._refused = resolved, time.monotonic(), printable(str(error), 300)
                self._report()
            raise
        self._report()

    def _adopt(self, version: ModelVersion, check: _Check | None) -> None:
        if self._fetched is None or self._fetched[0] != version:
            self._fetched = version, self._source.read(version)
        self._model = self._tried(*self._fetched, check)
        self._uncached, self._fetched = self._fetched, None

    def _tried(self, version: ModelVersion, content: bytes, check: _Check | None) -> Model:
        with blamed_on("The estimator", f"when {version} was tried"):
            model = load_model(version, content, self._recipe)
            if check and self._trial:
                check(model, self._trial)
            if check is not check_fit or self._trial is None:
                self._trial = first_trial(model)
        logger.info("%s is now version %d.", self._reference, version.number)
        return model


Served = Model | LiveModel


def as_served(estimator: Any) -> Served:
    """A `LiveModel` scales its rows itself, so a `Model` around it would scale them twice."""
    return estimator if isinstance(estimator, LiveModel) else as_model(estimator)


def current(served: Served) -> Model:
    """Return the version that serves now. A whole call must use one, whatever is swapped."""
    return served._model if isinstance(served, LiveModel) else served


def predict_with(served: Served, model: Model, rows: Array) -> Array:
    """Predict with what `current` has returned."""
    if isinstance(served, LiveModel):
        return served._predict_with(model, rows)
    return _output_of(model, rows)


def _output_of(model: Model, rows: Any) -> Array:
    output = model.predict(rows)
    if not isinstance(output, np.ndarray):
        raise InputError(
            "The model has several outputs, but a served model must have one. Join them in its "
            "predict(), or use ModelStore.get."
        )
    return output


def version_number(model: Served | None) -> int:
    return model.version.number if model and model.version else 0


def is_refusing(served: Served) -> bool:
    return isinstance(served, LiveModel) and served._refused is not None


def device_name(served: Served | None, tls_dir: str | Path | None) -> str:
    """Return what a device calls itself. Under TLS, the server knows its certificate's name."""
    given = served._name if isinstance(served, LiveModel) else None
    return given or ("" if tls_dir else socket.gethostname())
