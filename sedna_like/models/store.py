"""The model store: named, versioned models, with aliases that can be promoted and rolled back."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sedna_like.catalog.aliases import Alias, check_alias
from sedna_like.catalog.model_files import marked
from sedna_like.catalog.references import StoredModel, record_in
from sedna_like.catalog.versions import ModelVersion, VersionStore, digest_of, version_key
from sedna_like.data import Schema
from sedna_like.data.readers.loading import read
from sedna_like.errors import DamagedError, InputError
from sedna_like.models import files
from sedna_like.models.formats import load_model, save_model
from sedna_like.models.model import Model, as_model
from sedna_like.models.profiles import with_profile
from sedna_like.settings.checks import check_name
from sedna_like.settings.reading import ReadingSettings
from sedna_like.storage.records import encode
from sedna_like.storage.store import check_conditional_writes

T = TypeVar("T")


class ModelStore(VersionStore):
    """A registry of named, versioned models, which many processes may read and write at once.

    Methods take a model version as `reference`: NAME@NUMBER, NAME@ALIAS, NAME@latest, or a
    `ModelVersion`. NAME alone means the latest version, skipping any that `retrain` produced and
    found to be no better than the model it started from.

    Args:
        location: A folder, file:// or s3://bucket/prefix. The first `put` makes the folder.
    """

    _is_checked = False

    def put(
        self,
        name: str,
        model: Any,
        *,
        metrics: Mapping[str, float] | None = None,
        origin: Mapping[str, Any] | None = None,
        schema: Schema | None = None,
        alias: str | None = None,
        data: Any = None,
        reading: Mapping[str, Any] | None = None,
    ) -> ModelVersion:
        """Store a model as the next version of `name`, and return its record.

        If the latest version has the same bytes, schema, metrics and origin, no new one is added.

        Args:
            name: The model's name.
            model: A trained estimator, a Keras model, or the path of a .keras, .tflite, .onnx or
                .safetensors file or of a SavedModel's folder. Or a stored version to copy, as
                MODELS/NAME@VERSION, where MODELS is its model store's folder or URL.
            metrics: The model's metrics by name, which must be finite numbers.
            origin: Where the model came from, as a dict of anything that JSON can hold.
            schema: The model's columns, scaling and classes. By default the estimator's `schema`,
                or the one in the .json file that `download`, `export` and a worker's `output` write
                beside a model file.
            alias: An alias to point at the version, such as "production".
            data: Typical input rows, neither scaled nor encoded, or a file of them. Only their
                statistics are kept, as the `profile` from which an edge device measures drift.
            reading: The keywords with which `sedna_like.data.load` reads the `data` file.
        """
        check_name(name, "model")
        if alias is not None:
            check_alias(alias)
        is_reference = isinstance(model, str | Path)
        stored = files.read_checked(model, schema) if is_reference else save_model(model)
        stored = replace(stored, schema=_as_read_back(schema or stored.schema, Schema, "schema"))
        if data is not None:
            loaded = load_model(stored) if is_reference else as_model(model)
            if isinstance(data, str | Path):
                data = read(data, ReadingSettings.of(reading), stored.schema)
            stored = with_profile(stored, replace(loaded, schema=stored.schema), data)
        if metrics is not None:
            stored = replace(stored, metrics=_checked(metrics), means_of_sites=())
        version = self._add(name, stored, {**(origin or {}), **record_in(stored.origin)})
        if alias:
            self._point(alias, version)
        return version

    def get(self, reference: str | ModelVersion, *, estimator: Any = None) -> Model:
        """Load a model version from the store, ready to predict.

        Args:
            reference: The version to load, such as "watch@3" or "watch@production".
            estimator: The class, function or instance that the weights belong to. It is needed if
                the stored file cannot run by itself, as when it holds only weights.
        """
        version = self.resolve(reference)
        return load_model(StoredModel.of_version(version, self.read(version)), estimator)

    def download(self, reference: str | ModelVersion, path: str | Path) -> ModelVersion:
        """Write a model version's file to `path`, and its metadata beside it as `path`.json.

        `path` must have the file extension of the model's format, such as .onnx. For the formats
        "saved_model" and "custom", it must instead name a folder that does not exist yet.
        """
        version = self.resolve(reference)
        files.write(version, self.read(version), Path(path).expanduser())
        return version

    def promote(self, reference: str | ModelVersion, *, alias: str = "production") -> ModelVersion:
        """Point `alias` at a version, atomically, and return that version.

        Raises `DamagedError` unless its file is intact.
        """
        version = self.resolve(reference)
        self.read(version)
        self._point(alias, version)
        return version

    def rollback(self, name: str, *, alias: str = "production") -> ModelVersion:
        """Move a model's `alias` back to the version it pointed at before, and return that version.

        Called again, it goes further back.
        """
        check_name(name, "model")
        self.resolve(f"{name}@{alias}")
        self._check_store(name)
        return self._version(name, Alias(self._store, name, alias).roll_back())

    def _add(self, name: str, stored: StoredModel, origin: Mapping[str, Any]) -> ModelVersion:
        assert stored.format is not None
        numbers, parts = self._numbers(name), marked(stored.format, stored.content, stored.schema)
        version = ModelVersion(
            name=name,
            number=max(numbers, default=0) + 1,
            format=stored.format,
            file=secrets.token_hex(8),
            size=sum(map(len, parts)),
            digest=digest_of(*parts),
            created_at=datetime.now(UTC),
            estimator=stored.estimator,
            schema=stored.schema,
            metrics=stored.metrics,
            origin=_as_read_back(dict(origin), dict[str, Any], "origin"),
            profile=stored.profile,
            output_kind=stored.output_kind,
            means_of_sites=stored.means_of_sites,
        )
        if numbers and (latest := self._intact_twin(version, numbers[-1])):
            return latest
        self._check_store(name)
        self._store.put(f"{name}/files/{version.file}", parts)
        while not self._store.create(version_key(name, version.number), encode(version)):
            version = replace(version, number=version.number + 1)
        return version

    def _point(self, alias: str, version: ModelVersion) -> None:
        self._check_store(version.name)
        Alias(self._store, version.name, alias).point_at(version.number)

    def _check_store(self, name: str) -> None:
        """Check once that the storage has conditional writes, which concurrent writers need."""
        if not self._is_checked:
            check_conditional_writes(self._store, f"{name}/files", needs_delete=False)
            self._is_checked = True

    def _intact_twin(self, version: ModelVersion, number: int) -> ModelVersion | None:
        """Return an already stored model version that is a duplicate of `version`, or None.

        Only the model's version `number` is considered. It is a duplicate if its file is undamaged,
        and its metadata equals that of `version` except for the number, file name and creation
        time.
        """
        try:
            twin = self._version(version.name, number)
            if twin != replace(version, number=number, file=twin.file, created_at=twin.created_at):
                return None
            self.read(twin)
        except DamagedError:
            return None
        return twin


def _checked(metrics: Mapping[str, float]) -> dict[str, float]:
    for name, value in metrics.items():
        if not isinstance(value, Real) or not math.isfinite(value):
            raise InputError(f"The metric {name!r} is {value!r}. Give a finite number.")
    return {str(name): float(value) for name, value in metrics.items()}


def _as_read_back(value: object, kind: type[T], what: str) -> T:
    """Return `value` as it would come back from JSON, or raise if JSON cannot hold it."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value), type=kind)
    except (TypeError, msgspec.MsgspecError) as error:
        raise InputError(
            f"The {what} cannot be stored: {error}. Use text, finite numbers, lists and dicts."
        ) from error
