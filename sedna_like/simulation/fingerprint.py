"""Detect whether a simulation's data, code or settings have changed since its job was stored.

Each stored round of a simulated job records digests of the data, the code and the settings. The job
is resumed, or its stored result returned, only if those digests still match.
"""

import ast
import dataclasses
import importlib.util
import logging
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from hashlib import file_digest
from pathlib import Path, PurePath
from typing import Any

from sedna_like.data import DataSource
from sedna_like.errors import DamagedError, InputError
from sedna_like.federated.aggregator import Aggregator
from sedna_like.federated.logic.state import JobState
from sedna_like.simulation.hashing import Hasher, package_of
from sedna_like.simulation.workers import SimulatedWorker
from sedna_like.storage.round_store import RoundStore
from sedna_like.storage.store import open_store

logger = logging.getLogger(__name__)

_UNCHECKED_SETTINGS = {
    # These say where things are kept and how long to wait, or extend a job.
    *("job", "store", "listen", "metrics_listen", "keep_last", "after_round", "rounds", "patience"),
    *("give_up_after", "lost_after", "forget_after", "privacy_key"),
    *("output", "state_dir", "start_afresh", "audit_log", "ledger"),
    # The aggregator compares these itself, or the training data already shows them.
    *("strategy", "initial_model", "workers"),
}
_RANDOM_STATE = "the starting weights or random generators"
_REMEDY = "Give another job name, or delete the stored job to start afresh."


def fingerprint(
    job: Aggregator, workers: Sequence[SimulatedWorker], worker_settings: Mapping[str, Any]
) -> dict[str, str]:
    """Hash a simulation's data, code and settings, to detect changes when it is resumed.

    Return a dict that maps a readable name for each input, such as "the training data", to its
    digest. Error messages use these names to say what has changed.
    """
    content_of = cache(_content_named_by)

    def located(value: object) -> object:
        return (value, content_of(str(value))) if isinstance(value, str | PurePath) else value

    def data(value: object) -> object:
        if job.analysis and isinstance(value, DataSource):
            return value, dict(value._unrounded)  # Only an analysis uses these digits.
        if isinstance(value, str | PurePath) and value and Path(value).is_dir():
            return list(map(located, sorted(Path(value).rglob("*"))))
        # An iterator cannot be read without using it up, so it counts as different each time.
        return uuid.uuid4().hex if isinstance(value, Iterator) else located(value)

    # A setting at its default is left out, so that a later release can add one.
    settings = {
        field.name: value
        for field in dataclasses.fields(job)
        if (value := getattr(job, field.name)) not in (field.default, {})
    }
    settings |= {name: value for name, value in worker_settings.items() if value is not None}
    inputs = {
        "the training data": {worker.name: data(worker.train_data) for worker in workers},
        "the validation data": [data(worker.valid_data) for worker in workers],
        "the estimator": [located(worker.estimator) for worker in workers],
        "the strategy": located(_own_code_of(job.strategy)),
        "initial_model": job.initial_model is None,
    } | {name: located(settings[name]) for name in sorted(settings.keys() - _UNCHECKED_SETTINGS)}
    hasher = Hasher({package_of(worker.estimator) for worker in workers})
    digests = {name: hasher.digest(value) for name, value in inputs.items()}
    return digests | {_RANDOM_STATE: hasher.random_state.hexdigest()}


def check_stored_job(job: Aggregator, inputs: Mapping[str, str]) -> str | None:
    """Raise `InputError` if the job is already stored with different data, code or settings.

    `inputs` holds this simulation's digests of those, from `fingerprint`. A differing job that has
    not trained a round yet is deleted instead, so that a mistake in `train` can be corrected
    without choosing another job name. If the digests cannot settle the question, return a message
    that says why, to pass to `check_unverified_job`. Otherwise return None.
    """
    store = RoundStore(open_store(job.store), job.job)
    for round, generation in reversed(store.generations().items()):
        with suppress(DamagedError):  # The aggregator reports it, and goes back a round too.
            last = store.manifest(round, generation)
            break
    else:
        return None
    if last.round > job.rounds:
        raise InputError(
            f"{store.url()} has trained {last.round} rounds already, but rounds is {job.rounds}. "
            f"Read that round with Checkpoints, or run it anew. {_REMEDY}"
        )
    if not (stored := last.simulation_inputs):
        return f"{store.url()} has no record of its data and estimator."
    changed = [name for name in {**inputs, **stored} if inputs.get(name) != stored.get(name)]
    is_validated = last.settings.get("rounds") == 0 and store.evaluation(last)
    has_result = last.round or last.analysis or is_validated
    # An instance may draw new random weights in each process, and must still be able to resume.
    if changed == [_RANDOM_STATE] and has_result:
        return f"{store.url()} differs from this simulation in {_RANDOM_STATE}."
    if changed and not has_result and not store.charges():
        store.discard(last)
    elif changed:
        onward = f" To go on from its last model, give a new job initial_model={store.url()!r}."
        raise InputError(
            f"{store.url()} holds a simulation that differs from this one in: "
            f"{', '.join(changed)}. {_REMEDY}{'' if last.analysis else onward}"
        )
    return None


def check_unverified_job(why_unverified: str, state: JobState) -> None:
    """Warn or raise if a stored job cannot be confirmed to have this simulation's data and code.

    Call this only for such a job, with the reason as `why_unverified`. An unfinished job is resumed
    with a warning. A finished job raises `InputError`, so that its result is never passed off as
    this simulation's. Whether it is finished is read from the resumed `state`, since early stopping
    (`patience`) may have ended it before its last round.
    """
    if (state.stored_round or 0) >= state.last_round:
        raise InputError(
            f"{why_unverified} It is finished, so its result may not be this simulation's. "
            f"Read it with Checkpoints. {_REMEDY}"
        )
    logger.warning(
        "%s It goes on from its round %s. Is that wrong? %s",
        why_unverified,
        state.stored_round,
        _REMEDY,
    )


def _own_code_of(strategy: object) -> object:
    """Return the code of a user's aggregation strategy for hashing: its class or "file.py:Name".

    Return None for a built-in strategy.
    """
    if isinstance(strategy, str):
        return strategy if ":" in strategy else None
    return None if package_of(strategy) == "sedna_like" else type(strategy)


def _content_named_by(text: str) -> object:
    """Return the content of the file that a setting's text refers to, for hashing.

    For "file.py:Name" or "module:Name" that is the parsed source code, with its local imports. For
    the path of any other file it is a SHA-256 digest. If there is no such file, return None.
    """
    source, _, name = text.rpartition(":")
    with suppress(OSError, ValueError, ImportError, SyntaxError):  # Loading it reports the error.
        if source and name.isidentifier():
            spec = None if source.endswith(".py") else importlib.util.find_spec(source)
            return list(_parsed_with_imports(Path(spec.origin if spec and spec.origin else source)))
        with Path(text).open("rb") as file:
            return file_digest(file, "sha256").digest()
    return None


def _parsed_with_imports(script: Path) -> Iterator[str]:
    """Yield the AST dump of a Python file and of each local file that it imports, for hashing.

    Local files are those beside it or in the working directory. They are parsed and not imported,
    so this process need not load the estimator's framework.
    """
    files = [script.resolve()]
    for path in files:
        tree = ast.parse(path.read_bytes())
        yield ast.dump(tree)
        for module in _modules_imported_by(tree):
            for folder in (path.parent, files[0].parent, Path.cwd()):
                for file in (folder / f"{module}.py", folder / module / "__init__.py"):
                    if file.is_file() and file.resolve() not in files:
                        files.append(file.resolve())


def _modules_imported_by(tree: ast.AST) -> Iterator[str]:
    """Yield the relative path, without ".py", of each module that a Python file's AST may import.

    For `from a.b import c`, the paths are "a", "a/b" and "a/b/c".
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            up = [".."] * (getattr(node, "level", 0) - 1)
            for alias in node.names:
                parts = f"{getattr(node, 'module', '') or ''}.{alias.name}".strip(".").split(".")
                yield from ("/".join(up + parts[: end + 1]) for end in range(len(parts)))
