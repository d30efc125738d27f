"""Put models under a name, and get them back."""

import logging
import math
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sedna_like.data import Schema
from sedna_like.data.readers.loading import read
from sedna_like.errors import DamagedError, InputError, printable
from sedna_like.models import files
from sedna_like.models.aliases import Alias, last_moves
from sedna_like.models.comparison import sample_rows
from sedna_like.models.formats import Artifact, load_backend, load_model, save_model
from sedna_like.models.model import Model, as_model
from sedna_like.models.profiles import profile_of
from sedna_like.models.records import (
    LATEST,
    ModelVersion,
    Reference,
    check_alias,
    check_content,
    digest_of,
)
from sedna_like.settings.checks import check_name
from sedna_like.settings.reading import ReadingSettings
from sedna_like.storage.locations import open_store
from sedna_like.storage.store import folders_with, probe_writes
from sedna_like.storage.versioned import decode, encode

logger = logging.getLogger(__name__)
T = TypeVar("T")

_VERSION_KEY = re.compile(r"/(?P<number>[0-9]{8})\.json$")


class ModelStore:
    """Named, versioned models. Any number of processes may read and write at once.

    A `reference` is NAME@NUMBER, NAME@ALIAS, NAME for the latest version, or a `ModelVersion`.

    Args:
        location: A folder, file:// or s3://bucket/prefix. The first `put` makes the folder.
    """

    def __init__(self, location: str | Path) -> None:
        self._store = open_store(location)
        self._is_probed = False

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
    ) -> ModelVersion:
        """Store a model as the next version of `name`, and return its record.

        What equals the latest version in bytes, schema, metrics and origin is not stored again.

        Args:
            name: The model's name.
            model: A trained estimator, a Keras model, or the path of a .keras, .tflite or
                .safetensors file or of a SavedModel's folder.
            metrics: Finite numbers to keep with it.
            origin: Where it came from, as anything that JSON can hold.
            schema: Its columns, scaling and classes. By default the estimator's `schema`, or the
                one in FILE.json, which `download`, `export` and a worker's `output` write.
            alias: An alias to point at it, such as "production".
            data: Typical rows as they were measured, or a file of them. Only their statistics are
                kept, as the `profile` from which an edge measures drift.
        """
        check_name(name, "model")
        if alias is not None:
            check_alias(alias)
        is_file = isinstance(model, str | Path)
        artifact = files.read(model, schema) if is_file else save_model(model)
        if data is not None:
            backend = load_backend(artifact, None, model) if is_file else as_model(model).backend
            known = schema or artifact.schema
            data = read(data, ReadingSettings(), known) if isinstance(data, str | Path) else data
            profile = profile_of(backend.predict, known, sample_rows(data, known))
            artifact = replace(artifact, profile=profile)
        version = self._add(name, artifact, metrics or {}, origin or {}, schema)
        if alias:
            self._point(alias, version)
        return version

    def get(self, reference: str | ModelVersion, *, estimator: Any = None) -> Model:
        """Load a version, ready to predict.

        Args:
            reference: The version.
            estimator: The class, function or instance that the weights are for. It is needed
                where the file alone is not a whole model.
        """
        version = self.resolve(reference)
        return load_model(version, self.read(version), estimator)

    def download(self, reference: str | ModelVersion, path: str | Path) -> ModelVersion:
        """Write a version's file to `path`, and its record beside it as `path`.json.

        The path ends in the format's suffix. For saved_model and custom it is a new folder.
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
        """Point `alias` where it pointed before, and return that version.

        Called again, it goes further back.
        """
        check_name(name, "model")
        self.resolve(f"{name}@{alias}")
        return self._version(name, Alias(self._store, name, alias).roll_back())

    def names(self) -> list[str]:
        """List the models' names, sorted."""
        return folders_with(self._store, "versions", _VERSION_KEY)

    def versions(self, name: str) -> list[ModelVersion]:
        """List a model's versions, oldest first. A damaged record is left out, with a warning."""
        check_name(name, "model")
        versions = []
        for number in self._numbers(name):
            with _passed_over_if_damaged():
                versions.append(self._version(name, number))
        return versions

    def aliases(self, name: str) -> dict[str, int]:
        """Return the number of the version at which each of a model's aliases points.

        A damaged alias is left out, with a warning.
        """
        check_name(name, "model")
        aliases = {}
        for alias in sorted(last_moves(self._store, name)):
            with _passed_over_if_damaged():
                aliases[alias] = self.resolve(f"{name}@{alias}").number
        return aliases

    def resolve(self, reference: str | ModelVersion) -> ModelVersion:
        """Return the record of the version that `reference` names now."""
        name, label = Reference.parse(reference)
        if label.isdecimal():
            return self._version(name, int(label))
        if label == LATEST:
            return self._version(name, max(self._numbers(name), default=0))
        if move := Alias(self._store, name, label).last_move():
            return self._version(name, move.version)
        raise self._absent(name, label)

    def read(self, reference: str | ModelVersion) -> bytes:
        """Return the bytes of a version's file. Raises `DamagedError` unless they are intact."""
        version = self.resolve(reference)
        key = f"{version.name}/files/{version.file}"
        stored = self._store.read(key)
        if stored is None:
            raise DamagedError(
                f"The file of {version} is missing from {self._store.url(key)}. "
                "Restore it, or use another version."
            )
        content = stored.tobytes()
        check_content(version, content)
        return content

    def _add(
        self,
        name: str,
        artifact: Artifact,
        metrics: Mapping[str, float],
        origin: Mapping[str, Any],
        schema: Schema | None,
    ) -> ModelVersion:
        numbers = self._numbers(name)
        version = ModelVersion(
            name=name,
            number=max(numbers, default=0) + 1,
            format=artifact.format,
            file=secrets.token_hex(8),
            size=len(artifact.content),
            digest=digest_of(artifact.content),
            created_at=datetime.now(UTC),
            estimator=artifact.estimator,
            schema=_as_read_back(schema or artifact.schema, Schema, "schema"),
            metrics=_checked(metrics),
            origin=_as_read_back(dict(origin), dict[str, Any], "origin"),
            profile=artifact.profile,
        )
        if numbers and (latest := self._intact_twin(version, numbers[-1])):
            return latest
        self._store.put(f"{name}/files/{version.file}", [artifact.content])
        self._probe(name)
        while not self._store.create(_key(name, version.number), encode(version)):
            version = replace(version, number=version.number + 1)
        return version

    def _point(
        self, alias: str, version: ModelVersion, undoes: Callable[[int], bool] | None = None
    ) -> None:
        self._probe(version.name)
        Alias(self._store, version.name, alias).point_at(version.number, undoes)

    def _probe(self, name: str) -> None:
        if not self._is_probed:
            self._is_probed = True
            advice = "two writers from overwriting each other's version. Write one at a time."
            with suppress(InputError):  # a publisher need not be allowed to delete
                probe_writes(self._store, f"{name}/files", advice)

    def _intact_twin(self, version: ModelVersion, number: int) -> ModelVersion | None:
        try:
            twin = self._version(version.name, number)
            if twin != replace(version, number=number, file=twin.file, created_at=twin.created_at):
                return None
            self.read(twin)
        except DamagedError:
            return None
        return twin

    def _numbers(self, name: str) -> list[int]:
        matches = map(_VERSION_KEY.search, self._store.keys(f"{name}/versions"))
        return [int(match["number"]) for match in matches if match]

    def _version(self, name: str, number: int) -> ModelVersion:
        key = _key(name, number)
        content = self._store.read(key)
        if content is None:
            raise self._absent(name, str(number))
        version = decode(content.tobytes(), ModelVersion, self._store.url(key))
        if (version.name, version.number) != (name, number):
            shown = printable(str(version), 80)
            raise DamagedError(f"{self._store.url(key)} is damaged: it describes {shown}.")
        return version

    def _absent(self, name: str, label: str) -> InputError:
        numbers = self._numbers(name)
        if not numbers:
            names = printable(", ".join(self.names()), 200) or "none"
            return InputError(
                f"There is no model '{name}' in {self._store.url()}, whose models are: {names}. "
                "Check the model store and the name."
            )
        aliases = ", ".join(sorted(last_moves(self._store, name))) or "none"
        remedy = "" if label.isdecimal() else " To make an alias, see `sedna-like models promote`."
        return InputError(
            f"There is no {name}@{label} in {self._store.url()}. The latest version is "
            f"{numbers[-1]}, and the aliases are: {aliases}.{remedy}"
        )


def _key(name: str, number: int) -> str:
    return f"{name}/versions/{number:08d}.json"


def _checked(metrics: Mapping[str, float]) -> dict[str, float]:
    for name, value in metrics.items():
        if not isinstance(value, Real) or not math.isfinite(value):
            raise InputError(f"The metric {name!r} is {value!r}. Give a finite number.")
    return {str(name): float(value) for name, value in metrics.items()}


def _as_read_back(value: object, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(msgspec.json.encode(value), type=kind)
    except (TypeError, msgspec.MsgspecError) as error:
        raise InputError(
            f"The {what} cannot be stored: {error}. Use text, finite numbers, lists and dicts."
        ) from error


@contextmanager
def _passed_over_if_damaged() -> Iterator[None]:
    """Records are never replaced, so one that is damaged would hide all the others for good."""
    try:
        yield
    except DamagedError as error:
        logger.warning("%s", error)
