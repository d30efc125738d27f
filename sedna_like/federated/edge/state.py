"""What a worker keeps between rounds and across restarts: its last update and its carried state.

Carried state is whatever a site needs in the next round besides the global model, such as an
optimiser's moments or the layers that stay local.
"""

import logging
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import platformdirs
import safetensors.numpy
import xxhash
from safetensors import SafetensorError, safe_open

from sedna_like.durable import DiskFullError, drafted, is_full
from sedna_like.errors import DamagedError, InputError, SetupError
from sedna_like.federated.results import Result
from sedna_like.settings.peers import WorkerSettings
from sedna_like.storage import records
from sedna_like.storage.round_store import parse_tensors
from sedna_like.storage.store import check_writable
from sedna_like.weights.codec import Codec
from sedna_like.weights.layout import DTYPES, Array
from sedna_like.weights.packing import Packing, Payload

logger = logging.getLogger(__name__)

_UPDATE, _CARRIED, _BEFORE = "update", "carried/", "before/"

_trained_here: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The estimators that this process has trained, and their models, keyed by `id()`. A worker looks
its own up here to detect that they have already been trained."""
_trained_with_slots: dict[int, Any] = {}
"""The same for trained estimators with `__slots__`, which cannot be referred to weakly."""


class StateError(InputError):
    """The error that stops a worker whose state folder is lost, damaged or cannot be written."""

    shareable = "The site's state folder is lost, damaged or cannot be written."


@dataclass(frozen=True)
class UpdateKey:
    """The cache key of a worker's update: the job, round, model and hyperparameters behind it."""

    job_id: str
    round: int
    base_digest: str
    hyperparameters_digest: str | None = None
    """A hash of the seed and hyperparameters with which a cached update was trained. It is None if
    read from an older state file that lacks it, and then matches any hash."""

    def matches(self, wanted: "UpdateKey") -> bool:
        return self in (wanted, replace(wanted, hyperparameters_digest=None))


def hyperparameters_digest(hyperparameters: Mapping[str, Any]) -> str:
    """Return a hash of the hyperparameters' `repr`, for the cache key of a trained update.

    If equal values have different `repr`s, the only cost is a cache miss, which retrains a round.
    """
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return xxhash.xxh3_128_hexdigest(ascii(sorted(hyperparameters.items())).encode())


@dataclass(frozen=True)
class TrainedRound:
    """The outcome of one round of local training.

    It has the metrics, the new weights, and the state that the site keeps for the next round, such
    as optimiser moments.
    """

    key: UpdateKey
    result: Result
    update: Payload | None = None
    carried: dict[str, Array] = field(default_factory=dict)
    """The state that a site keeps for its next round, such as optimiser moments or local layers."""
    before: dict[str, Array] = field(default_factory=dict)
    """The site's optimiser state and local layers from before this round, kept in case the
    aggregator repeats the round."""


def state_folder(settings: WorkerSettings, simulation_folder: Path | None = None) -> Path:
    """Return the folder in which a worker keeps the state of all its jobs."""
    root = settings.state_dir or simulation_folder or platformdirs.user_state_dir("sedna-like")
    return Path(os.path.expanduser(root)).absolute()  # noqa: PTH111


class SiteState:
    """A worker's last trained round in one job, held in memory and saved to its state folder.

    The round is always saved if the site keeps optimiser state or local layers between rounds, or
    if the job uses secure aggregation. Otherwise it is saved only if `state_dir` is set, since the
    file would only spare a restarted worker from training that round again.

    Args:
        simulation_folder: The state folder of a simulated site, unless `state_dir` is set. A real
            site defaults to the operating system's per-user folder for application state.
    """

    def __init__(self, settings: WorkerSettings, simulation_folder: Path | None = None) -> None:
        self._folder = state_folder(settings, simulation_folder) / settings.job
        self.seals_folder = self._folder / f"{settings.name}.seals"
        """The folder for two things that secure aggregation saves: the site's secret, and for each
        round the names of the sites that its update is summed with."""
        self._is_simulated = bool(simulation_folder) and not settings.state_dir
        self.is_masked = False
        """Whether the job uses secure aggregation."""
        self.saved_round = 0
        """The number of the last round whose saved state the site needs after a restart, or 0.
        Saved state is needed if it includes optimiser state or site-local layers, or if the round
        used secure aggregation. The aggregator records this number, so that a lost state file is
        detected."""
        self._settings = settings
        self._path: Path
        self._last: TrainedRound | None = None
        self._first_state: dict[str, Array] = {}
        self._is_saved = True
        self.check_writable()

    def check_writable(self) -> None:
        """Raise an error if the worker will use its state folder, but cannot write to it.

        It uses the folder if `state_dir` is set, if the estimator keeps state between rounds, or if
        the job uses secure aggregation.
        """
        if self._settings.state_dir or self._first_state or self.is_masked:
            check_writable(self._folder / str(self._settings.name), "--state-dir")

    def start_from(self, state: dict[str, Array]) -> None:
        """Record the optimiser state and site-local layers of a newly built estimator.

        The site starts from these values until it has trained a round.
        """
        _check_storable(state)
        self._first_state = state

    def load(self, job_id: str, expected_round: int) -> None:
        """Load the site's last trained round for job `job_id` from its state file.

        Raise `StateError` if the file is missing, damaged or out of date, and the site needs its
        content to go on.

        Args:
            expected_round: The last round that, by the aggregator's record, this site has saved.
        """
        self._path = self._folder / f"{self._settings.name}@{job_id}.safetensors"
        # Outside simulations, jobs of one name share the folder: an aggregator can choose any id.
        if self._is_simulated:
            self.seals_folder = self._path.with_suffix(".seals")
        if self.is_masked and expected_round and not self.seals_folder.is_dir():
            self._refuse(f"This site has masked updates, but {self.seals_folder} is missing")
        # Older state folders have no job id in the file's name, and only in its content.
        unmarked = self._folder / f"{self._settings.name}.safetensors"
        path = next((each for each in (self._path, unmarked) if os.path.exists(each)), None)  # noqa: PTH110
        try:
            last = _read(path) if path else None
        except (OSError, SafetensorError, KeyError, DamagedError) as error:
            if expected_round or self._first_state:
                self._refuse(f"{path} is damaged ({error})")
            return
        if path and last and last.key.job_id == job_id:
            self._path, self._last = path, last
        if (saved := self._last.key.round if self._last else 0) < expected_round:
            self._refuse(
                f"This site saved its state in round {expected_round} of the job, but {self._path} "
                + (f"is from round {saved}" if saved else "is missing")
            )
        if self._settings.epsilon and self._last and not self._last.result.privacy:
            if self._last.carried and self._last.result.samples:
                self._refuse(f"The state in {path} was trained without epsilon")
            self._last = None
        if self._last and self._is_needed(self._last):
            self.saved_round = self._last.key.round

    def check_trained(self, output: str | Path) -> None:
        """Raise `StateError` unless this site has trained in the job, and so may replace `output`.

        A worker that is run again under another name finds no state, and the aggregator expects
        none. Its untrained local layers would then replace the trained ones in the file `output`.
        """
        if self._last is None:
            self._refuse(
                f"{output} would be replaced by a model with untrained local layers, since "
                f"{self._path} is missing. Check that --name is the same as before, or give "
                "another --output"
            )

    def recall(self, key: UpdateKey) -> TrainedRound | None:
        """Return the site's last trained round if it has the cache key `key`, or else None.

        The key covers the job, the round number, the global model and the hyperparameters.
        """
        last = self._last
        if last is None or last.key.matches(key):
            return last
        self.free_update(key.round - 1)
        return None

    def free_update(self, closed_round: int) -> None:
        """Free the last update, which is as large as the model, if its round has closed."""
        if (last := self._last) and last.key.round <= closed_round:
            self._last = replace(last, key=replace(last.key, base_digest=""), update=None)

    def carried_at(self, round: int) -> dict[str, Array]:
        """Return the site's optimiser state and local layers to use with `round`'s global model."""
        if (last := self._last) is None:
            return self._first_state
        return last.carried if last.key.round <= round else last.before or self._first_state

    def keep(self, trained: TrainedRound, packing: Packing) -> None:
        """Cache the outcome of a round of local training in memory, for `save` to write to disk."""
        _check_storable(trained.carried)
        last = self._last
        # A second aggregator that lags behind the real one must not roll this site's state back.
        if last and last.carried and last.key.round > trained.key.round:
            logger.warning(
                "Round %d is redone, but the oldest carried state is from before round %d. The "
                "result may differ from the first.",
                trained.key.round,
                last.key.round,
            )
        elif self._is_written(trained) and not _is_finite(trained.update, packing):
            # NaN must neither live on in the carried state, nor be sent again after a restart.
            self._last, self._is_saved = replace(trained, carried=trained.before), True
        else:
            self._last, self._is_saved = trained, not self._is_written(trained)

    def save(self) -> None:
        """Write the last trained round to the worker's state file, if it still has to be saved.

        A full disk raises `DiskFullError`.
        """
        if self._is_saved or (last := self._last) is None:
            return
        try:
            _write(self._path, last)
        except (OSError, SafetensorError) as error:
            if not self._is_needed(last):
                logger.warning("Cannot write %s (%s). A restart would retrain.", self._path, error)
            elif is_full(error):
                raise DiskFullError(
                    f"Cannot write {self._path}: its disk is full. Make room for --state-dir."
                ) from error
            else:
                raise StateError(
                    f"--state-dir cannot be written. Saving {self._path} failed ({error}), and a "
                    "restart would lose this site's state. Give --state-dir a writable folder."
                ) from error
        self._is_saved = True
        self.saved_round = last.key.round if self._is_needed(last) else 0

    def _is_needed(self, trained: TrainedRound) -> bool:
        return bool(trained.carried) or self.is_masked

    def _is_written(self, trained: TrainedRound) -> bool:
        return self._is_needed(trained) or bool(self._settings.state_dir)

    def _refuse(self, problem: str) -> None:
        """Raise `StateError` to report a `problem` with the worker's saved state, such as its loss.

        Only log a warning if the site's `start_afresh` setting allows it to continue without that
        state.
        """
        if "state" not in self._settings.start_afresh:
            raise StateError(
                f"{problem}. Without it, this site cannot go on as the job expects. Give "
                "the --state-dir that it used before (on Kubernetes, a stateClaim), or restore "
                "the file. To go on without it, give --start-afresh state."
            )
        logger.warning("%s. Going on without it, as start_afresh allows.", problem)


def note_trained(estimator: Any) -> None:
    """Remember, for as long as this process runs, that an estimator's weights may be trained."""
    try:
        _trained_here[id(estimator)] = estimator
    except TypeError:
        _trained_with_slots[id(estimator)] = estimator
    # The model is noted too, since a later run may put a new estimator around it.
    with suppress(AttributeError, TypeError):
        _trained_here[id(estimator.model)] = estimator.model


def was_trained_here(estimator: Any) -> bool:
    """Return whether an earlier worker of this process has trained an estimator or its model."""
    parts = estimator, getattr(estimator, "model", None)
    return any(id(part) in _trained_here or id(part) in _trained_with_slots for part in parts)


@dataclass(frozen=True, kw_only=True)
class _Record:
    """The JSON metadata in a worker's state file, which describes the saved round of training.

    It has the job, round and model that the update was trained for, and the resulting metrics.
    """

    format_version: int = 3
    """The version of the state file's format. Version 2 added the site's state from before the
    round, and version 3 added the number of rows from which each metric was computed."""
    assignment: UpdateKey
    report: Result


def _write(path: Path, trained: TrainedRound) -> None:
    """Save a trained round to a worker's state file: its update, metrics and carried state.

    The file is replaced atomically, so a crash cannot leave parts of two different rounds in it.
    """
    tensors = {_CARRIED + name: array for name, array in trained.carried.items()}
    tensors |= {_BEFORE + name: array for name, array in trained.before.items()}
    if trained.update is not None:
        tensors[_UPDATE] = trained.update.data
    record = records.encode(_Record(assignment=trained.key, report=trained.result))
    metadata = {"record": record.decode(), "digest": _digest(record, tensors)}
    with drafted(path) as draft:
        safetensors.numpy.save_file(tensors, draft, metadata)


def _read(path: Path) -> TrainedRound:
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
    content = metadata["record"].encode()
    record = records.decode(content, _Record, str(path))
    tensors = parse_tensors(path.read_bytes())
    if _digest(content, tensors) != metadata["digest"]:
        raise DamagedError("it does not match its digest")
    update = Payload.of(tensors.pop(_UPDATE)) if _UPDATE in tensors else None
    carried, before = (
        {name.removeprefix(prefix): v for name, v in tensors.items() if name.startswith(prefix)}
        for prefix in (_CARRIED, _BEFORE)
    )
    return TrainedRound(record.assignment, record.report, update, carried, before)


def _digest(record: bytes, tensors: dict[str, Array]) -> str:
    digest = xxhash.xxh3_128(record)
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.reshape(-1).view("uint8").data)
    return digest.hexdigest()


def _check_storable(state: Mapping[str, Array]) -> None:
    for name, value in state.items():
        if not isinstance(name, str) or value.dtype.name not in DTYPES:
            raise SetupError(
                f"get_state() gives {name!r} as {value.dtype}, which a state file cannot hold. "
                "Give arrays of numbers, with text as their names."
            )


def _is_finite(update: Payload | None, packing: Packing) -> bool:
    data = update.data if update else None
    return data is None or not Codec(packing).check(lambda block: block.view(data), len(data))
