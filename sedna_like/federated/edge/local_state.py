"""The state that a worker keeps between rounds: its last update, and what its estimator carries."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from sedna_like.errors import InputError
from sedna_like.federated.edge.state_file import StateFile, TrainedRound, UpdateKey
from sedna_like.weights.layout import DTYPES, Array, is_finite
from sedna_like.weights.packing import Packing, Payload

logger = logging.getLogger(__name__)


class LocalState:
    """A worker's last update and carried state, in memory and, with `state_dir`, in a file."""

    def __init__(self, file: StateFile | None, *, is_private: bool = False) -> None:
        self._file = file
        self._last = file.read() if file else None
        if is_private and self._last and not self._last.result.privacy:
            logger.warning("The state in state_dir was trained without epsilon, so it is dropped.")
            self._last = None
        self._first_state: dict[str, Array] = {}
        self._is_saved = True

    def start_from(self, state: dict[str, Array]) -> None:
        """Note what the estimator carries when it is newly built."""
        self._check_storable(state)
        self._first_state = state

    def recall(self, key: UpdateKey) -> TrainedRound | None:
        """Return the result of this very key, if it has been trained."""
        last = self._last
        if last is None or last.key.matches(key):
            return last
        if last.key.round < key.round:
            # That update is of no more use, and is as large as the model.
            spent = replace(last.key, base_digest="")
            self._last = replace(last, key=spent, update=None)
        return None

    def state_at(self, job_id: str, round: int) -> dict[str, Array]:
        """Return the carried state that goes with the global model of `round`."""
        last = self._last_of(job_id)
        if last is None:
            return self._first_state
        return last.carried if last.key.round <= round else last.before or self._first_state

    def keep(self, trained: TrainedRound, packing: Packing) -> None:
        self._check_storable(trained.carried)
        last = self._last_of(trained.key.job_id)
        # An aggregator that is behind, and about to lose its race, must not cost us our state.
        if last and last.carried and last.key.round > trained.key.round:
            logger.warning(
                "Round %d is redone, but the oldest carried state is from before round %d. The "
                "result may differ from the first.",
                trained.key.round,
                last.key.round,
            )
            return
        if (trained.carried or self._file) and not _is_finite(trained.update, packing):
            # NaN must neither live on in the carried state, nor be sent again after a restart.
            self._last = replace(trained, carried=trained.before)
            self._is_saved = True
            return
        self._last, self._is_saved = trained, False

    def save(self) -> None:
        """Write the last round to the file, unless it is there. Raises `DiskFullError`."""
        if self._file and self._last and not self._is_saved:
            self._file.write(self._last)
        self._is_saved = True

    def _last_of(self, job_id: str) -> TrainedRound | None:
        return self._last if self._last and self._last.key.job_id == job_id else None

    def _check_storable(self, state: Mapping[str, Array]) -> None:
        for name, value in state.items() if self._file else ():
            if not isinstance(name, str) or value.dtype.name not in DTYPES:
                raise InputError(
                    f"get_state() gives {name!r} as {value.dtype}, which state_dir cannot hold. "
                    "Give arrays of numbers, with text as their names."
                )


def _is_finite(update: Payload | None, packing: Packing) -> bool:
    return update is None or all(is_finite(each.view(update.data)) for each in packing.segments)
