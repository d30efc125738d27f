"""A served model that switches version when its alias, such as "watch@production", is moved."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from sedna_like.backend.export.named_tensors import from_records
from sedna_like.backend.protocol import is_unbuilt
from sedna_like.catalog.aliases import LATEST, Alias
from sedna_like.catalog.references import StoredModel
from sedna_like.catalog.versions import ModelVersion, Reference, check_content
from sedna_like.data import Schema
from sedna_like.errors import (
    DamagedError,
    InputError,
    SednaLikeError,
    UnavailableError,
    blamed_on,
    printable,
)
from sedna_like.inference.client import InferenceClient
from sedna_like.inference.messages import OutputError
from sedna_like.models import Model, ModelStore
from sedna_like.models.formats import load_model
from sedna_like.models.model import as_model, declared_input
from sedna_like.monitoring import show_progress
from sedna_like.settings.checks import check_name, check_seconds
from sedna_like.settings.peers import DEFAULT_POLL_SECONDS
from sedna_like.storage.records import decode, encode
from sedna_like.storage.store import FolderStore
from sedna_like.transport.v1 import inference_pb2 as pb
from sedna_like.weights.layout import Array, is_finite

logger = logging.getLogger(__name__)

START_SECONDS = 3.0
"""The longest that a `LiveModel` that starts from its disk cache waits for a newer version.

After this time its constructor returns, and the cached version serves until the check is done.
"""
REFUSAL_SECONDS = 600.0
"""The seconds that `LiveModel` waits before it retries a model version that it has refused.

A version is refused if it fails to load or to pass its checks. Loading it at every poll would be
wasteful, but the cause may be temporary, such as a damaged file or a lack of memory.
"""

_REMEDY = "Roll the alias back, and publish a model for another task under another name."


class Trial(NamedTuple):
    """A test case for new model versions: an input row, and the serving version's output for it."""

    row: Array
    output: Array


_Check = Callable[[Model, Trial], None]


class LiveModel:
    """A model that follows an alias such as "watch@production", and hot-swaps to new versions.

    A new version is loaded and tested while the old one keeps serving. It is refused if it is
    damaged, or if its inputs or outputs differ from the old version's. Such a difference is allowed
    only after a rollback of the old version. The constructor loads the first version, and a
    background thread polls the alias until `close()`.

    Args:
        reference: The model version: NAME@NUMBER, NAME@ALIAS, or just NAME for the latest version
            that retraining has not rejected.
        models: The model store: a folder, file:// or s3://bucket/prefix. Give this or `cloud`.
        cloud: HOST:PORT of a `sedna-like serve` from which to download the model.
        estimator: The estimator class to load the weights into, if the stored format needs one.
        cache_dir: A folder in which to keep the last working version, so that the device can start
            without a network connection.
        poll_every: Seconds between checks of which version the alias points at.
        timeout: Seconds that each such check waits for `cloud`. A download has no time limit.
        name: What `sedna-like status --server` calls this device. By default, the name in its
            certificate, or else the host name.
        tls_dir: A folder with ca.crt, tls.crt and tls.key, for mutual TLS with `cloud`.
        insecure: Allow unencrypted connections to other machines.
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
        self._source: ModelStore | InferenceClient
        if cloud is not None and models is None:
            self._source = InferenceClient(
                cloud, timeout=timeout, tls_dir=tls_dir, insecure=insecure
            )
        elif models is not None and cloud is None:
            self._source = ModelStore(models)
        else:
            raise InputError(f"Where is {reference}? Give either models or cloud.")
        self._reference = Reference.parse(reference)
        self._recipe = estimator
        self._cache = None if cache_dir is None else FolderStore(Path(cache_dir).expanduser())
        self._cache_key = f"{self._reference.name}@{self._reference.label or LATEST}.model"
        self._trial: Trial | None = None
        self._refused: tuple[tuple[ModelVersion, bool], float, str] | None = None
        """The last model version that failed to load or to pass its checks, or None.

        It is kept as ((the version, whether it came from a rollback), the time, the error message).
        """
        self._fetched: tuple[ModelVersion, bytes] | None = None
        """A model version and its file's bytes, downloaded but not yet accepted for serving.

        They are kept so that another attempt to load the version needs no second download.
        """
        self._uncached: tuple[ModelVersion, bytes] | None = None
        self._complaint = ""
        self._refreshing = threading.Lock()
        self._closed, looked = threading.Event(), threading.Event()
        if cached := self._from_cache():
            self._model = cached
        else:
            try:
                self._adopt(self._look_up(0)[0], None)
                self._fill_cache()
            except BaseException:
                self._hang_up()
                raise
            self._report()
            looked.set()
        threading.Thread(target=self._follow, args=(poll_every, looked), daemon=True).start()
        looked.wait(START_SECONDS)

    @property
    def version(self) -> ModelVersion:
        """The model version that currently makes the predictions."""
        version = self._model.version
        assert version is not None
        return version

    @property
    def schema(self) -> Schema:
        """The input columns, class names and input scaling of the model version that is in use."""
        return self._model.schema

    def predict(self, rows: Any) -> Array:
        """Return the predictions of the model version in use for `rows` of unscaled inputs.

        The version's own input scaling is applied first.
        """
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
        """Check which model version the followed alias points at, and switch to it if it is new.

        If that fails, the error is logged and the old version keeps serving.
        """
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
        """Stop polling for new model versions. The version in use still predicts."""
        self._closed.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _follow(self, poll_every: float, looked: threading.Event) -> None:
        while not self._closed.wait(poll_every if looked.is_set() else 0):
            self.refresh()
            looked.set()
        self._hang_up()

    def _hang_up(self) -> None:
        if isinstance(self._source, InferenceClient):
            self._source._hang_up()

    def _from_cache(self) -> Model | None:
        """Load the model version that is cached on disk, or return None if there is no usable one.

        The cache file holds one line of version metadata, followed by the model file's bytes.
        """
        try:
            if self._cache and (stored := self._cache.read(self._cache_key)) is not None:
                record, _, content = stored.tobytes().partition(b"\n")
                version = decode(record, ModelVersion, self._cache.url(self._cache_key))
                check_content(version, content)
                return self._tried(version, content, None)
        except SednaLikeError as error:
            logger.warning("The cached model is of no use: %s", error)
        return None

    def _fill_cache(self) -> None:
        """Save the model version in use to the disk cache, so that the device can start offline.

        If the write fails, it is tried again at each poll for a new version.
        """
        if self._cache and self._uncached:
            version, content = self._uncached
            self._cache.put(self._cache_key, [encode(version), content])
        self._uncached = None

    def _look_up(self, serving: int) -> tuple[ModelVersion, bool]:
        if isinstance(self._source, ModelStore):
            return look_up(self._source, str(self._reference), serving)
        refusal = self._refused[2] if self._refused else ""
        device = pb.Device(
            name=self._own_name, model=self._reference.name, version=serving, refusal=refusal
        )
        return self._source._resolve(str(self._reference), device)

    def _report(self) -> None:
        """Tell the server which model version this device runs or refuses. Errors are ignored."""
        if isinstance(self._source, InferenceClient):
            with suppress(SednaLikeError):
                self._look_up(self.version.number)

    def _update(self) -> None:
        version, rolled_back = resolved = self._look_up(self.version.number)
        if self._refused:
            refused, refused_at, _ = self._refused
            if resolved == refused and time.monotonic() < refused_at + REFUSAL_SECONDS:
                return
        elif version == self.version:
            return
        self._refused = None
        try:
            if version == self.version:
                self._fetched = None
            elif not rolled_back:
                _check_schema(version, self.schema)
                self._adopt(version, _check_fit)
            else:
                # The version in use was rolled back, so the new one need not match its form.
                is_later = version.number > self.version.number
                self._adopt(version, _check_sound if is_later else None)
        except SednaLikeError as error:
            if not isinstance(error, UnavailableError):
                self._refused = resolved, time.monotonic(), printable(str(error), 300)
                self._report()
            raise
        self._report()

    def _adopt(self, version: ModelVersion, check: _Check | None) -> None:
        if self._fetched is None or self._fetched[0] != version:
            source = self._source
            read = source.read if isinstance(source, ModelStore) else source._download
            self._fetched = version, read(version)
        self._model = self._tried(*self._fetched, check)
        self._uncached, self._fetched = self._fetched, None

    def _tried(self, version: ModelVersion, content: bytes, check: _Check | None) -> Model:
        with blamed_on("The estimator", f"when {version} was tried"):
            model = load_model(StoredModel.of_version(version, content), self._recipe)
            if check and self._trial:
                check(model, self._trial)
            if check is not _check_fit or self._trial is None:
                self._trial = _first_trial(model)
        logger.info("%s is now version %d.", self._reference, version.number)
        return model


def look_up(store: ModelStore, reference: str, serving: int) -> tuple[ModelVersion, bool]:
    """Resolve a reference such as "watch@production" to a version in the model store.

    Return that version, and a flag that is True if the alias in the reference has been rolled back
    from version number `serving`, which is the version that the caller runs now.
    """
    version, parsed = store.resolve(reference), Reference.parse(reference)
    if parsed.is_alias and serving not in (0, version.number):
        with suppress(DamagedError):
            return version, Alias(store._store, *parsed).has_rolled_back(serving)
    return version, False


def _first_trial(model: Model) -> Trial | None:
    """Run a model on a dummy input row of ones, and return the row and the output as a `Trial`.

    Return None if the model does not declare its input shape. The call also warms the model up.
    """
    if (declared := declared_input(model)) is None:
        return None
    row = np.ones((1, *declared[0]), declared[1])
    return Trial(row, np.asarray(model.backend.predict(row.copy())))


def _check_schema(version: ModelVersion, schema: Schema) -> None:
    """Raise `InputError` if a new model version's data format differs from the one in use.

    Its inputs, classes and image format are compared with `schema`, that of the version in use.
    """
    for kind in ("inputs", "classes", "images"):
        ours, theirs = getattr(schema, kind), getattr(version.schema, kind)
        if ours and ours != theirs:
            shown = printable(f"{theirs}, not {ours}", 300)
            raise InputError(f"{version} is refused: its {kind} are {shown}. {_REMEDY}")


def _check_fit(model: Model, trial: Trial) -> None:
    """Check that a new model version can replace the current one, or raise `InputError`.

    The new model is run on the test row in `trial`. Its output must have the same shape as the
    current model's output, and must be finite if that is.
    """
    refused = f"{model.version} is refused"
    try:
        output = np.asarray(model.backend.predict(from_records(trial.row.copy())))
    except Exception as error:
        raise InputError(
            f"{refused}: it raised {type(error).__name__} for a row of the shape "
            f"{trial.row.shape[1:]} ({printable(str(error), 300)}). {_REMEDY}"
        ) from error
    if output.shape != trial.output.shape:
        raise InputError(
            f"{refused}: its outputs have the shape {output.shape[1:]}, not "
            f"{trial.output.shape[1:]}. {_REMEDY}"
        )
    _check_finite(model, output, trial)


def _check_sound(model: Model, trial: Trial) -> None:
    """Raise `InputError` if a new model version outputs NaN or infinity for a test row.

    It replaces the usual check once the version in use has been rolled back. It does not compare
    output shapes, since the new version need not match a version that was withdrawn.
    """
    if own := _first_trial(model):
        output = own.output
    else:
        try:
            output = np.asarray(model.backend.predict(from_records(trial.row.copy())))
        except Exception:
            return
    _check_finite(model, output, trial)


def _check_finite(model: Model, output: Array, trial: Trial) -> None:
    if is_finite(trial.output) and not is_finite(output):
        raise InputError(
            f"{model.version} is refused: its outputs are not finite. Roll the alias back."
        )


Served = Model | LiveModel


def as_served(estimator: Any) -> Served:
    """Return an estimator as a model that can be served: a `Model` or a `LiveModel`.

    A `LiveModel` is returned unchanged, because wrapping it would scale its inputs twice.
    """
    return estimator if isinstance(estimator, LiveModel) else as_model(estimator)


def current(served: Served) -> Model:
    """Return the `Model` that `served` predicts with now: itself, or a `LiveModel`'s current one.

    Keep the result for a whole request, since a `LiveModel` may switch versions at any time.
    """
    return served._model if isinstance(served, LiveModel) else served


def predict_with(served: Served, model: Model, rows: Array) -> Array:
    """Return the outputs of `model` for `rows`, as one array.

    `served` is the possibly hot-swapping model, and `model` is the version of it that the caller
    got from `current(served)` and keeps for a whole request. If `served` is a `LiveModel`, it may
    keep one of the rows, to test later versions with.
    """
    if isinstance(served, LiveModel):
        return served._predict_with(model, rows)
    return _output_of(model, rows)


def _output_of(model: Model, rows: Any) -> Array:
    output = model.predict(rows)
    if not isinstance(output, np.ndarray):
        raise OutputError(
            "The model has several outputs, but a served model must have one. Join them in its "
            "predict(), export one with --keep-output, or use ModelStore.get."
        )
    return output


def version_number(model: Served | None) -> int:
    return model.version.number if model and model.version else 0


def is_refusing(served: Served) -> bool:
    return isinstance(served, LiveModel) and served._refused is not None


def device_name(served: Served | None, tls_dir: str | Path | None) -> str:
    """Return the name by which this edge device reports itself to the inference server.

    It is the `name` given to a `LiveModel`, if any. Otherwise it is the host name, or "" with TLS,
    where the server takes the name from the device's certificate.
    """
    given = served._name if isinstance(served, LiveModel) else None
    return given or ("" if tls_dir else socket.gethostname())
