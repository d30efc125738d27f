"""Load weights from Keras model files, and store extra metadata in the files that are saved.

Loading checks that the file's tensors fit the model. The metadata holds the random seeds and the
input shapes and dtypes, which Keras does not save but an exact restore needs.
"""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import msgspec
import numpy as np
import safetensors

from sedna_like.backend.keras.variables import assign, input_record, seed_variables
from sedna_like.backend.tensorflow.checkpoints import StoredCheckpoint, is_checkpoint
from sedna_like.backend.tensors import MisfitError
from sedna_like.errors import SetupError

FORMAT_VERSION = 1
SEEDS_NAME = "sedna_like_seeds"
_SEEDS_KEY = f"{SEEDS_NAME}/.ATTRIBUTES/VARIABLE_VALUE"
_MAX_SEEDS_BYTES = 2**20


class Extras(msgspec.Struct, frozen=True, omit_defaults=True):
    """The seeds and input shapes that this package adds to a Keras model file."""

    format_version: int
    next_seed: int
    layers: list[list[int]]
    """The seed generator's state for each of the model's random layers, such as Dropout."""
    inputs: dict[str, Any] | None = None
    """The shapes and dtypes of a saved Keras model's inputs. A model that declares no `keras.Input`
    needs them to create its weights before the file can be loaded into it."""


def encode_extras(model: Any, next_seed: int) -> bytes:
    layers = [variable.numpy().tolist() for variable in seed_variables(model)]
    return msgspec.json.encode(Extras(FORMAT_VERSION, next_seed, layers, input_record(model)))


def add_extras(path: str, extras: bytes) -> None:
    """Add a JSON record of seeds and input shapes to a .keras or .h5 file. Keras ignores it."""
    if path.endswith(".keras"):
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(SEEDS_NAME, extras)
    else:
        with h5py.File(path, "a") as file:
            file.attrs[SEEDS_NAME] = extras.decode()


def restore_seeds(model: Any, path: str) -> int | None:
    """Restore the seed state of a Keras model's random layers, such as Dropout, from a saved file.

    Return the seed that the file holds for the next training epoch, or None if it holds no seeds.
    """
    if not (content := _read_extras(path)):
        return None
    if (version := msgspec.json.decode(content)["format_version"]) > FORMAT_VERSION:
        raise SetupError(
            f"The file's seeds have format version {version}, but this release reads up to "
            f"{FORMAT_VERSION}. Upgrade sedna_like, or use load_weights()."
        )
    extras, seeds = msgspec.json.decode(content, type=Extras), seed_variables(model)
    assign(seeds, [np.array(state, v.dtype) for state, v in zip(extras.layers, seeds, strict=True)])
    return extras.next_seed


def read_input_record(path: str) -> Any:
    """Read the input shapes and dtypes of the Keras model that is saved at `path`.

    Return a dict with "input_shape" and, if the file records them, "dtypes". Return None if the
    file records no input shapes.
    """
    if (content := _read_extras(path)) and (record := msgspec.json.decode(content).get("inputs")):
        return record
    if not path.endswith(".keras"):
        return None
    with zipfile.ZipFile(path) as archive:
        record = msgspec.json.decode(archive.read("config.json")).get("build_config") or {}
    return record if record.get("input_shape") else None


def _read_extras(path: str) -> bytes | None:
    if path.endswith(".safetensors"):
        with safetensors.safe_open(path, "numpy") as file:
            return str((file.metadata() or {}).get(SEEDS_NAME, "")).encode()
    if is_checkpoint(path):
        checkpoint = StoredCheckpoint(path)
        return checkpoint.read(_SEEDS_KEY).tobytes() if checkpoint.has(_SEEDS_KEY) else None
    if not path.endswith(".keras"):
        with h5py.File(path) as file:
            return str(file.attrs.get(SEEDS_NAME, "")).encode()
    with zipfile.ZipFile(path) as archive:
        if SEEDS_NAME not in archive.namelist():
            return None
        with archive.open(SEEDS_NAME) as member:
            return member.read(_MAX_SEEDS_BYTES)


def load_variables(model: Any, path: str) -> None:
    """Load the variable values in a .keras or .h5 file into a Keras model.

    This is not atomic: if it raises, some of the model's variables may already be overwritten.
    """
    if not path.endswith((".keras", ".h5", ".hdf5")):
        raise ValueError("it is no .keras file, .h5 file, checkpoint or job")
    if not path.endswith(".keras"):
        check_h5_order(model, path)
    model.load_weights(path)
    # Keras takes the layers that it knows from a deeper model, and says nothing of the rest.
    stored = _count_weights(path) if path.endswith((".keras", ".weights.h5")) else 0
    if stored > len(model.weights):
        raise MisfitError(f"it has {stored} tensors, but the model has {len(model.weights)}")


def check_h5_order(model: Any, path: str) -> None:
    """Raise if Keras would load the tensors of an .h5 file into the wrong variables of `model`.

    An .h5 file lists each layer's trainable tensors before its frozen ones, and Keras matches them
    by position. The order therefore differs if the file was saved with other parts of a nested
    model frozen.
    """
    with h5py.File(path) as file:
        root = file.get("model_weights", file)
        groups = (root[name] for name in root.attrs.get("layer_names", ()))
        stored = [np.asarray(group.attrs.get("weight_names", ()), str).tolist() for group in groups]
    layers = [layer for layer in model.layers if layer.weights]
    for layer, theirs in zip(layers, filter(None, stored), strict=False):
        weights = layer.trainable_weights + layer.non_trainable_weights
        ours = [getattr(weight, "path", weight.name) for weight in weights]
        for first, second in zip(_spellings(ours), _spellings(theirs), strict=True):
            if first != second and sorted(first) == sorted(second):
                raise SetupError(
                    f"{Path(path).name} was saved with other layers of {layer.name!r} frozen, so "
                    "its tensors would land in the wrong places. Load it in build() before you "
                    "freeze or unfreeze any, or save it as .keras."
                )


def _spellings(paths: list[str]) -> tuple[list[str], list[str]]:
    """Normalise Keras weight paths, so that two builds of one model can be compared.

    Return two lists, each with one name per path. The first has only the variable's name
    ("kernel"). The second also has its layer's name, with the layers of each kind renumbered from
    zero ("dense_0/kernel").
    """
    pairs = [f"/{path}".removesuffix(":0").split("/")[-2:] for path in paths]
    numbers: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for owner in sorted({owner for owner, _ in pairs}, key=lambda name: (len(name), name)):
        kind = re.sub(r"_\d+$", "", owner)
        numbers[owner] = f"{kind}_{counts[kind]}"
        counts[kind] += 1
    return [name for _, name in pairs], [f"{numbers[owner]}/{name}" for owner, name in pairs]


def _count_weights(path: str) -> int:
    names: list[str] = []
    with _opened_weights(path) as file:
        file.visit(names.append)
    parts = (name.split("/") for name in names)
    # Weights have numbers as keys. An entry with a name, such as idf_weights, is not a weight.
    return sum(
        part[-2:-1] == ["vars"]
        and part[-1].isdecimal()
        and not any("optimizer" in p or "metrics" in p for p in part)
        for part in parts
    )


@contextmanager
def _opened_weights(path: str) -> Iterator[Any]:
    if not path.endswith(".keras"):
        with h5py.File(path) as file:
            yield file
        return
    with (
        zipfile.ZipFile(path) as archive,
        archive.open("model.weights.h5") as member,
        h5py.File(member) as file,
    ):
        yield file
