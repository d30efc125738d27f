"""The smoke test that a new version must pass before it replaces the one that serves."""

from typing import NamedTuple

import numpy as np

from sedna_like.data import Schema
from sedna_like.errors import InputError, printable
from sedna_like.models import Model, ModelVersion
from sedna_like.models.model import declared_input
from sedna_like.weights.layout import Array, is_finite

_REMEDY = "Roll the alias back, and publish a model for another task under another name."


class Trial(NamedTuple):
    """A row that the model in use has answered, as its estimator took it, and the answer."""

    row: Array
    output: Array


def first_trial(model: Model) -> Trial | None:
    """Try a model on a row of ones, if it says what its rows look like. This warms it up too."""
    if (declared := declared_input(model)) is None:
        return None
    row = np.ones((1, *declared[0]), declared[1])
    return Trial(row, np.asarray(model.backend.predict(row.copy())))


def check_schema(version: ModelVersion, schema: Schema) -> None:
    """Raise `InputError` unless `version` serves the callers of one with this schema."""
    for kind in ("inputs", "classes", "images"):
        ours, theirs = getattr(schema, kind), getattr(version.schema, kind)
        if ours and ours != theirs:
            shown = printable(f"{theirs}, not {ours}", 300)
            raise InputError(f"{version} is refused: its {kind} are {shown}. {_REMEDY}")


def check_fit(model: Model, trial: Trial) -> None:
    """Raise `InputError` unless `model` answers the trial's row in the same form."""
    refused = f"{model.version} is refused"
    try:
        output = np.asarray(model.backend.predict(trial.row.copy()))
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


def check_sound(model: Model, trial: Trial) -> None:
    """Like `check_fit`, for a model that may take other rows and give other outputs."""
    if own := first_trial(model):
        output = own.output
    else:
        try:
            output = np.asarray(model.backend.predict(trial.row.copy()))
        except Exception:
            return
    _check_finite(model, output, trial)


def _check_finite(model: Model, output: Array, trial: Trial) -> None:
    if is_finite(trial.output) and not is_finite(output):
        raise InputError(
            f"{model.version} is refused: its outputs are not finite. Roll the alias back."
        )
