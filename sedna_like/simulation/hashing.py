"""Compute digests of data, code and settings that are the same in every process.

A pickle would not do: it holds only the name of an importable class, and its bytes vary with the
order of sets, with memory addresses and with the names that Keras generates.
"""

import copyreg
import random
import sys
import uuid
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import xxhash

from sedna_like.data.images import Images
from sedna_like.data.schema.encoding import Schema
from sedna_like.data.source import DataSource, is_frame

_FRAMEWORKS = {"keras", "sklearn", "tensorflow", "tf_keras", "torch"}
"""The ML libraries whose classes and functions are always hashed by name, never by their code.

This holds even if the estimator comes from one. Any other package that supplies the estimator is
hashed by its code.
"""
_GENERATED_NAMES = {"name", "shared_object_id", "inbound_nodes", "input_layers", "output_layers"}
"""The keys of a Keras model's config that are left out when the model is hashed.

They hold names and ids that Keras generates, such as "dense_3", which vary between processes.
"""
_WRAPPED = ("__wrapped__", "fget", "func", "_func")
"""The names of the attributes under which a wrapper object stores the function that it wraps.

Decorators, properties and `tf.data` use these. The hasher reads them to hash the function's code.
"""


class Hasher:
    """Hashes any Python value (data, code or settings) so that every process gets the same digest.

    The user's functions and classes are hashed by their code and by the globals that the code uses.
    Functions and classes of an installed library are hashed by name only, unless the library is
    listed in the constructor's `packages`.
    """

    def __init__(self, packages: set[str]) -> None:
        self.random_state = xxhash.xxh3_64()
        """A separate hash of all model weights and random generator states in the hashed values.

        These may differ in every process, so they are kept out of the result of `Hasher.digest`.
        """
        self._packages = packages - _FRAMEWORKS
        self._seen: dict[int, tuple[object, str]] = {}

    def digest(self, value: Any) -> str:
        """Return a short string that identifies a Python value by content, to detect changes."""
        if value is None or isinstance(value, Number | np.generic | np.dtype):
            return str(value)
        if isinstance(value, str | PurePath):
            return xxhash.xxh3_64_hexdigest(ascii(str(value)).encode())
        if isinstance(value, bytes | bytearray | memoryview):
            return xxhash.xxh3_64_hexdigest(value)
        if id(value) not in self._seen:
            # The value is kept, so that no other object can take its id.
            self._seen[id(value)] = value, "a reference to itself"
            try:
                digest = self.digest(",".join(map(self.digest, self._parts(value))))
            except Exception:  # What fails to be read counts as different each time.
                digest = uuid.uuid4().hex
            self._seen[id(value)] = value, digest
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Images):
            yield value.format
            yield from map(value._read, value.locations)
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
        """Yield the parts by which a user's class or function is hashed.

        For a class, these are its bases and attributes. For a function, they are its code, its
        default arguments, and the globals and closure variables that it uses.
        """
        if isinstance(value, type):
            yield value.__bases__
            own = {k: v for k, v in vars(value).items() if callable(v) or k[:2] != "__"}
            # PyTorch wraps an optimiser's `step` when the class is first used.
            if getattr(own.get("step"), "hooked", False):
                own["step"] = own["step"].__wrapped__
            yield own
        elif isinstance(value, FunctionType):
            yield value.__code__, value.__defaults__, value.__kwdefaults__
            names = sorted(_names_in(value.__code__))
            used = [value.__globals__[name] for name in names if name in value.__globals__]
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # The variable has no value yet.
                    used.append(cell.cell_contents)
            for each in used:  # It grows, to follow package.module.function.
                if isinstance(each, ModuleType) and self._is_own(each):
                    members = [vars(each)[name] for name in names if name in vars(each)]
                    used += [new for new in members if all(new is not old for old in used)]
            yield used

    def _contents(self, value: Any) -> Iterator[Any]:
        """Yield the values by which a class instance is hashed: usually what pickle would store.

        A tensor is hashed by its numbers, and a Keras object by its config.
        """
        kind = type(value)
        packages = {package_of(base) for base in kind.__mro__}
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self.random_state.update(self.digest(_pickled_state(value)).encode())
        elif hasattr(kind, "__array__"):
            yield self._numbers(value)
        elif hasattr(kind, "get_config") and packages & {"keras", "tf_keras"}:
            for method in ("get_config", "get_compile_config"):
                with suppress(AttributeError, NotImplementedError):
                    yield _without_generated_names(getattr(value, method)())
            if hasattr(kind, "get_weights"):
                self.random_state.update(self.digest(value.get_weights()).encode())
        else:
            yield [getattr(value, name, None) for name in _WRAPPED]
            # TensorFlow's graphs and functions are numbered anew in each process.
            if package_of(kind) != "tensorflow" or hasattr(kind, "element_spec"):
                yield _pickled_state(value)

    def _numbers(self, tensor: Any) -> object:
        """Convert a TensorFlow or PyTorch tensor to a NumPy array, so that it can be hashed.

        For a model's weight, return only the shape, and hash the values into `random_state`. For a
        symbolic tensor, return None.
        """
        is_weight = getattr(tensor, "requires_grad", False) or hasattr(tensor, "trainable")
        try:
            if hasattr(tensor, "detach"):
                tensor = tensor.detach().cpu()
                tensor = tensor.float() if "bfloat16" in str(tensor.dtype) else tensor
            array = np.asarray(tensor)
        except Exception:  # Symbolic tensors and handles have no numbers.
            return None
        if is_weight:
            self.random_state.update(self.digest(array).encode())
        return array.shape if is_weight else array

    def _is_own(self, value: Any) -> bool:
        """Return whether a class, a function or a module is the user's code, not a library's."""
        package = package_of(value)
        if package == "sedna_like" or package in sys.stdlib_module_names:
            return False
        module = sys.modules.get(package)
        places = [getattr(module, "__file__", None) or "", *getattr(module, "__path__", ())]
        folders = {folder for place in places for folder in Path(place).parts}
        return package in self._packages or not folders & {"site-packages", "dist-packages"}


def package_of(value: Any) -> str:
    """Return the name of the top-level package that defines `value`."""
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return (name or "").partition(".")[0]


def _pickled_state(value: Any) -> object:
    """Return what pickle would store of an object, or None for a handle such as a lock."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        state = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(state, str):
        return state
    if isinstance(value, DataSource | Schema):
        # Without these newer fields, each has the digest that earlier releases have stored.
        newer = {"_unrounded", "exact_inputs", *(() if getattr(value, "text", ()) else ["text"])}
        kept = {name: each for name, each in vars(value).items() if name not in newer}
        return [*state[:2], kept, *state[3:]]
    return [list(part) if isinstance(part, Iterator) else part for part in state]


def _names_in(code: CodeType) -> set[str]:
    """Return the global and attribute names that a function and its inner functions use."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _without_generated_names(config: Any) -> Any:
    if isinstance(config, dict):
        kept = config.keys() - _GENERATED_NAMES
        return {key: _without_generated_names(config[key]) for key in kept}
    return list(map(_without_generated_names, config)) if isinstance(config, list) else config
