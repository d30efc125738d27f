"""Save an estimator and load it, so that a failure changes neither the file nor the model."""

import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from sedna_like.backend.protocol import EstimatorMethods, accepted
from sedna_like.backend.tensors import LocalTensors, MisfitError, fitted, with_own_base
from sedna_like.catalog import model_files
from sedna_like.catalog.references import open_from_store, parse_weights
from sedna_like.durable import drafted
from sedna_like.errors import SednaLikeError, SetupError, cause_of
from sedna_like.weights.layout import PYTORCH, Array, framework_difference


def check_name(methods: EstimatorMethods, location: str) -> None:
    """Raise `InputError` unless the estimator can be saved in the format that `location` names."""
    is_adapter = "" in methods.suffixes
    if is_adapter and model_files.format_named_by(location) not in (None, "safetensors"):
        raise SetupError(f"Cannot save to {location}: an adapter is a folder. Give it no ending.")
    if not methods.save.is_own and not location.endswith(methods.suffixes):
        raise SetupError(
            f"Cannot save to {location}: the estimator has no save(path) of its own. "
            f"Define it, or give a name that ends in {' or '.join(methods.suffixes)}."
        )


def save(methods: EstimatorMethods, location: str) -> None:
    """Save an estimator's model to `location`, which is a local path or an S3 URL.

    If saving fails, any file that was already at `location` is left unchanged.
    """
    check_name(methods, location)
    write: Callable[[str], object] = methods.save
    if location.endswith(".safetensors"):
        by_name = methods.without_own_files().save
        write = by_name if methods.names_safetensors else partial(_write_safetensors, methods)
    elif methods.save.is_own and (path := model_files.local_path(location)):
        # It writes in place, since the format may record its own path, as TensorFlow's Saver does.
        with _restored_on_error(path):
            write(str(path))
        return
    with model_files.published(location) as draft:
        write(str(draft))


def load(
    methods: EstimatorMethods, location: str, options: Mapping[str, Any], weights_only: bool = False
) -> None:
    """Load a model file, a job's checkpoint or a model store's version into an estimator.

    If that fails, the estimator is unchanged.

    Args:
        options: Keywords for the estimator's `load`, which gets those that it takes.
        weights_only: Prefer `load_weights` to `load`, and so leave the optimiser as it is.
    """
    stored = None if location.endswith(".safetensors") else open_from_store(location)
    if stored is None:
        model_files.check_exists(location)
    with _explained(location):
        if stored and (problem := stored.framework_difference(methods.framework)):
            raise MisfitError(problem)
        if stored and stored.checkpoint:
            # A round lacks the local tensors, and perhaps the frozen. The estimator keeps its own.
            local, own = (
                LocalTensors(methods.roles()),
                methods.tensors() if methods.get_weights else (),
            )
            shared = with_own_base(stored.checkpoint, local.shared(own), methods.layer_digests())
            methods.write_weights(local.joined(shared, local.local(own)))
            return
        with stored.as_file() if stored else model_files.fetched(location) as path:
            is_safetensors = path.suffix == ".safetensors"
            reader = methods.without_own_files() if is_safetensors else methods
            read = reader.load_weights if weights_only else reader.load
            if not read.is_own:
                methods.wrapper.build_for_file(str(path))
            if is_safetensors and not methods.names_safetensors:
                weights = parse_weights(path.read_bytes(), location)
                if weights.framework == PYTORCH:
                    raise MisfitError(
                        str(framework_difference(PYTORCH, "", "the estimator's model"))
                    )
                methods.write_weights(weights.arrays)
            else:
                with _undone_on_error(methods) if read.is_own else nullcontext():
                    read(str(path), **accepted(read, options))


def _write_safetensors(methods: EstimatorMethods, path: str) -> None:
    """Write an estimator's weights to a .safetensors file, keyed by index in `get_weights()`."""
    weights = methods.read_weights()
    # safetensors would scramble an array that is not in C order.
    tensors = {f"{i:05d}": np.asarray(tensor, order="C") for i, tensor in enumerate(weights)}
    safetensors.numpy.save_file(tensors, path, methods.wrapper.safetensors_metadata())


@contextmanager
def _restored_on_error(path: Path) -> Iterator[None]:
    """Back up the model at `path` while a `with` block overwrites it, and restore it on errors.

    The backup covers the file or folder `path` and its companions, such as `path`.index. It is kept
    beside them in the folder `.NAME.earlier-RANDOM`, where NAME is the last part of `path`. If the
    process is killed, the backup stays there, and no later save touches it.
    """

    def parts() -> list[Path]:
        entries = path.parent.iterdir()
        return [each for each in entries if f"{each.name}.".startswith(f"{path.name}.")]

    earlier = path.with_name(f".{path.name}.earlier-{secrets.token_hex(4)}")
    with drafted(earlier) as draft:
        draft.mkdir()
        for part in filter(Path.exists, parts()):
            (shutil.copytree if part.is_dir() else shutil.copy2)(part, draft / part.name)
    try:
        yield
    except BaseException:
        # Links are followed, since the failed save has written through them.
        for part in map(Path.resolve, parts()):
            shutil.rmtree(part) if part.is_dir() else part.unlink(missing_ok=True)
        for part in earlier.iterdir():
            shutil.move(part, path.with_name(part.name).resolve())
        earlier.rmdir()
        raise
    shutil.rmtree(earlier)


@contextmanager
def _undone_on_error(methods: EstimatorMethods) -> Iterator[None]:
    """Restore the estimator's weights if a load in the block fails, or changes their shapes."""
    before: list[Array] = []
    # An estimator may have no weights to give until it has loaded some.
    with suppress(Exception):
        forms = methods.forms()
        before = [tensor.copy() for tensor in methods.read_weights()]
    try:
        yield
        if before:
            fitted(methods.read_weights(), forms)
    except BaseException:
        if before:
            methods.set_weights(before)
        raise


@contextmanager
def _explained(location: str) -> Iterator[None]:
    """Turn a library's exception for a bad model file into an `InputError` that names the file."""
    try:
        yield
    except MisfitError as error:
        raise SetupError(
            f"{location} does not fit the model: {error.problem}. "
            "Load a model that has the same layers."
        ) from error
    except SednaLikeError:
        raise
    except Exception as error:
        raise SetupError(
            f"Cannot load {location}: it is damaged, of another kind or for another model "
            f"({type(error).__name__}). Check the file, or copy it again.",
            private=f"The cause: {cause_of(error)}.",
        ) from error
