"""Detect that a stored simulation was run with other data, code or settings than it is given now.

Each manifest of a simulated job holds a digest of every input. A job is resumed, or its stored
result returned, only if the digests still match.
"""

import ast
import dataclasses
import importlib.util
import logging
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from sedna_like.data.images import Images
from sedna_like.data.source import is_frame
from sedna_like.errors import DamagedError, InputError
from sedna_like.federated.aggregator import Aggregator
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
_STARTING_WEIGHTS = "the estimator's starting weights"
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_FRAMEWORKS = {"keras", "sklearn", "tensorflow", "tf_keras", "torch"}
"""Libraries whose models may be given as the estimator. Their code is not the user's."""
_PLAIN_PACKAGES = {"argparse", "scipy", "sedna_like", "sklearn", "torch", "types"}
"""Libraries whose objects hold only data and settings. A logger, say, differs in each process."""
_GENERATED_NAMES = {"name", "shared_object_id", "inbound_nodes", "input_layers", "output_layers"}
"""The entries of a Keras config that depend on how many layers the process has made so far."""


def fingerprint(
    job: Aggregator, workers: Sequence[SimulatedWorker], worker_settings: Mapping[str, Any]
) -> dict[str, str]:
    """Return a digest of each of a simulation's inputs, under the name that an error gives it."""
    estimators = [worker.estimator for worker in workers]
    located = {id(estimator): estimator for estimator in estimators}
    located = {key: _located(estimator) for key, estimator in located.items()}
    code = _Hasher({_package_of(estimator) for estimator in estimators} - _FRAMEWORKS)
    data = _Hasher(set(), is_data=True)
    defaults = {field.name: field.default for field in dataclasses.fields(job)}
    # A setting at its default is left out, so that a later release can add one.
    settings = {
        name: value
        for name, value in vars(job).items()
        if name not in _UNCHECKED_SETTINGS and value not in (defaults[name], {})
    }
    settings |= {
        name: value
        for name, value in worker_settings.items()
        if name not in _UNCHECKED_SETTINGS and value is not None
    }
    return {
        "the training data": data.digest({w.name: _readable(w.train_data) for w in workers}),
        "the validation data": data.digest([_readable(w.valid_data) for w in workers]),
        "the estimator": code.digest([located[id(each)] for each in estimators]),
        _STARTING_WEIGHTS: code.weights.hexdigest(),
        "the strategy": code.digest(_located(_own_code_of(job.strategy))),
        "initial_model": code.digest(job.initial_model is None),
    } | {name: code.digest(_located(value)) for name, value in settings.items()}


def check_stored_job(job: Aggregator, inputs: Mapping[str, str]) -> None:
    """Raise `InputError` if the store holds a job of this name that is not the one asked for.

    A simulation that never got past its starting model is discarded instead, so that a mistake in
    `train` can be corrected without choosing another name.
    """
    store = RoundStore(open_store(job.store), job.job)
    for round, generation in reversed(store.generations().items()):
        with suppress(DamagedError):  # The aggregator reports it, and goes back a round too.
            last = store.manifest(round, generation)
            break
    else:
        return
    remedy = f"Give another job name, or delete {store.url()} to start afresh."
    if last.round > job.rounds:
        raise InputError(
            f"{store.url()} has trained {last.round} rounds already, but rounds is {job.rounds}. "
            f"Read that round with Checkpoints, or run it anew. {remedy}"
        )
    if not (stored := last.simulation_inputs):
        if last.round == job.rounds:
            raise InputError(
                f"{store.url()} is finished, and has no record of its data and estimator, so its "
                f"result may not be this simulation's. Read it with Checkpoints. {remedy}"
            )
        logger.warning(
            "%s has no record of its inputs, so it goes on from its stored round %d unchecked. "
            "Have the data, the estimator or the settings changed? %s",
            *(store.url(), last.round, remedy),
        )
        return
    changed = [name for name in {**inputs, **stored} if inputs.get(name) != stored.get(name)]
    # An instance may draw new random weights in each process, and must still be able to resume.
    if changed == [_STARTING_WEIGHTS] and 0 < last.round < job.rounds:
        return
    if changed and last.round == 0 and not store.charges():
        store.discard(last)
    elif changed:
        raise InputError(
            f"{store.url()} holds a simulation that differs from this one in: "
            f"{', '.join(changed)}. {remedy} To go on from its last model, give a new job "
            f"initial_model={store.url()!r}."
        )


class _Hasher:
    """Computes digests of data, code and settings that are the same in every process.

    The user's own functions and classes count by their code, and by the globals that it uses.
    Those of an installed library count by name only, unless the library is one of `packages`.
    """

    def __init__(self, packages: set[str], *, is_data: bool = False) -> None:
        self.weights = xxhash.xxh3_64()
        """The digest of the Keras and PyTorch weights met so far, which `digest` leaves out."""
        self._packages = packages
        self._is_data = is_data
        self._seen: dict[int, tuple[object, str]] = {}

    def digest(self, value: Any) -> str:
        """Return a short text that changes whenever `value` does."""
        if value is None or isinstance(value, Number | np.generic | Enum | range | np.dtype):
            return str(value)
        if isinstance(value, str | PurePath):
            return xxhash.xxh3_64_hexdigest(ascii(str(value)).encode())
        if id(value) not in self._seen:
            # The value is kept, so that no other object can take its id.
            self._seen[id(value)] = value, "a reference to itself"
            hashed = xxhash.xxh3_64()
            try:
                for part in self._parts(value):
                    is_raw = isinstance(part, memoryview)
                    hashed.update(part if is_raw else f"{self.digest(part)},".encode())
            except Exception:  # What cannot be read counts as different each time.
                hashed.update(uuid.uuid4().bytes)
            self._seen[id(value)] = value, hashed.hexdigest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        """Yield the values that make up `value`, and its raw bytes as memoryviews."""
        if isinstance(value, bytes | bytearray):
            yield memoryview(value)
        elif isinstance(value, Images):
            yield value.format
            yield from (memoryview(value._read(location)) for location in value.locations)
        elif is_frame(value):
            yield from ((name, np.asarray(column)) for name, column in value.items())
        elif isinstance(value, np.ndarray):
            yield value.shape, value.dtype, np.ma.getmask(value)
            flat = np.asarray(value).ravel()
            yield from flat.tolist() if value.dtype.hasobject else [flat.view(np.uint8).data]
        elif isinstance(value, Mapping):
            yield from sorted(self.digest(k) + self.digest(v) for k, v in value.items())
        elif isinstance(value, Set):
            yield from sorted(map(self.digest, value))
        elif isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, CodeType):
            yield value.co_code, value.co_consts, value.co_names, value.co_varnames
        elif isinstance(value, FunctionType | type | ModuleType):
            yield value.__name__
            if self._is_own(value):
                yield from self._definition(value)
        else:
            yield type(value)
            yield from self._contents(value)

    def _definition(self, value: Any) -> Iterator[Any]:
        """Yield the code of a class or a function, and the outside values that it refers to."""
        if isinstance(value, type):
            yield value.__bases__
            yield {k: v for k, v in vars(value).items() if callable(v) or not k.startswith("__")}
        elif isinstance(value, FunctionType):
            yield value.__code__, value.__defaults__, value.__kwdefaults__
            names, used = sorted(_names_in(value.__code__)), []
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # The variable has no value yet.
                    used.append(cell.cell_contents)
            used += [value.__globals__[name] for name in names if name in value.__globals__]
            for each in used:
                yield each
                if isinstance(each, ModuleType) and self._is_own(each):
                    yield [vars(each).get(name) for name in names]

    def _contents(self, value: Any) -> Iterator[Any]:
        """Yield what an instance holds, as far as its class can be relied on to show it."""
        kind = type(value)
        packages = {_package_of(base) for base in kind.__mro__}
        if isinstance(value, partial):
            yield value.func, value.args, value.keywords
        elif isinstance(value, MethodType):
            yield value.__func__, value.__self__
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, cached_property):
            yield value.func
        elif "__wrapped__" in getattr(value, "__dict__", ()):
            yield value.__wrapped__
        elif hasattr(kind, "__array__"):
            yield from self._tensor(value)
        elif hasattr(kind, "get_config") and packages & {"keras", "tf_keras"}:
            for method in ("get_config", "get_compile_config"):
                with suppress(AttributeError, NotImplementedError):
                    yield _without_generated_names(getattr(value, method)())
            if hasattr(kind, "get_weights"):
                self.weights.update(self.digest(value.get_weights()).encode())
        elif dataclasses.is_dataclass(value) and not self._is_own(kind):
            yield {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        elif self._is_own(kind) or packages & _PLAIN_PACKAGES or hasattr(kind, "element_spec"):
            yield getattr(value, "__dict__", None)
        elif self._is_data and hasattr(kind, "__len__") and hasattr(kind, "__getitem__"):
            yield from (value[row] for row in range(len(value)))

    def _tensor(self, value: Any) -> Iterator[Any]:
        """Yield the numbers of a framework's tensor, unless they are a model's weights."""
        is_weight = getattr(value, "requires_grad", False) or hasattr(value, "trainable")
        with suppress(Exception):  # Symbolic tensors and handles have no numbers.
            if hasattr(value, "detach"):
                value = value.detach().cpu()
                value = value.float() if "bfloat16" in str(value.dtype) else value
            array = np.asarray(value)
            if is_weight:
                self.weights.update(self.digest(array).encode())
            yield array.shape if is_weight else array

    def _is_own(self, value: Any) -> bool:
        """Return whether a class, a function or a module is the user's code, not a library's."""
        package = _package_of(value)
        if package == "sedna_like" or package in sys.stdlib_module_names:
            return False
        module = sys.modules.get(package)
        places = [getattr(module, "__file__", None) or "", *getattr(module, "__path__", ())]
        is_installed = any(_LIBRARY_FOLDERS & set(Path(place).parts) for place in places)
        return package in self._packages or not is_installed


def _package_of(value: Any) -> str:
    """Return the name of the top-level package that defines `value`."""
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return (name or "").partition(".")[0]


def _own_code_of(strategy: object) -> object:
    """Return the class or the file that defines a strategy, or None for a built-in strategy."""
    if isinstance(strategy, str):
        return strategy if ":" in strategy else None
    return None if _package_of(strategy) == "sedna_like" else type(strategy)


def _names_in(code: CodeType) -> set[str]:
    """Return the global and attribute names that a function and its inner functions use."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _without_generated_names(config: Any) -> Any:
    """Return a Keras config without the names that Keras numbers anew in each call."""
    if isinstance(config, dict):
        kept = config.keys() - _GENERATED_NAMES
        return {key: _without_generated_names(config[key]) for key in kept}
    return list(map(_without_generated_names, config)) if isinstance(config, list) else config


def _readable(data: object) -> object:
    """Return what stands for a site's data in its digest.

    A folder stands for its files. An iterator cannot be read without using it up, so it counts as
    different each time.
    """
    if isinstance(data, str | PurePath) and data and Path(data).is_dir():
        return [_located(file) for file in sorted(Path(data).rglob("*"))]
    return uuid.uuid4().hex if isinstance(data, Iterator) else _located(data)


def _located(value: object) -> object:
    """Add a digest of its content to a text that names a file or code. Leave other values."""
    if not isinstance(value, str | PurePath):
        return value
    hashed = xxhash.xxh3_64()
    for content in _content_named_by(str(value)):
        hashed.update(content)
    return str(value), hashed.hexdigest()


def _content_named_by(text: str) -> Iterator[bytes]:
    """Yield the code that "file.py:Name" or "module:Name" refers to, or a data file's bytes.

    Code is parsed and not imported, so this process need not load the estimator's framework, and
    comments and layout do not count. The neighbouring files that it imports count too.
    """
    source, _, name = text.rpartition(":")
    with suppress(OSError, ValueError, ImportError, SyntaxError):  # Loading it reports the error.
        if not (source and name.isidentifier()):
            with Path(text).open("rb") as file:
                yield from iter(partial(file.read, 2**20), b"")
            return
        spec = None if source.endswith(".py") else importlib.util.find_spec(source)
        files = [Path(spec.origin if spec and spec.origin else source)]
        for path in files:
            tree = ast.parse(path.read_bytes())
            yield ast.dump(tree).encode()
            for node in ast.walk(tree):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    for module in (getattr(node, "module", ""), *(n.name for n in node.names)):
                        neighbour = path.parent / f"{str(module).replace('.', '/')}.py"
                        if neighbour.is_file() and neighbour not in files:
                            files.append(neighbour)
