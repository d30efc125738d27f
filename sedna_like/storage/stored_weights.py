"""Read a list of weights from a safetensors file or a job's round, without any framework."""

import re
from pathlib import Path

import safetensors

from sedna_like.errors import InputError, printable
from sedna_like.storage.checkpoints import find_round
from sedna_like.storage.locations import split_location
from sedna_like.storage.round_store import RoundStore
from sedna_like.storage.tensor_files import parse_tensors
from sedna_like.weights.layout import Array
from sedna_like.weights.packing import PackedModel

_JOB = re.compile(r"(?P<job>.*?)(@(?P<round>[0-9]+|best))?", re.DOTALL)


def read_weights(location: str | Path) -> list[Array]:
    """Read FILE.safetensors or STORE/JOB[@ROUND], from a path, file:// or s3://."""
    store, name = split_location(location)
    if name.endswith(".safetensors"):
        content = store.read(name)
        if content is None:
            raise InputError(f"There is no file {store.url(name)}. Check the path.")
        return parse_weights(content.tobytes(), store.url(name))
    if name.endswith((".keras", ".h5", ".pb", ".npz", ".pt", ".pth")):
        raise InputError(
            f"{store.url(name)} is neither a .safetensors file nor a job. "
            "Have the workers load it instead: they then supply the starting model."
        )
    return read_model(location).weights()


def read_model(location: str | Path) -> PackedModel:
    """Read STORE/JOB[@ROUND]."""
    store, name = split_location(location)
    match = _JOB.fullmatch(name)
    assert match
    round_store = RoundStore(store, match["job"])
    if match["round"] == "best":
        return round_store.model(find_round(round_store, "best"))
    return round_store.model(
        find_round(round_store, int(match["round"]) if match["round"] else None)
    )


def parse_weights(content: bytes, url: str) -> list[Array]:
    try:
        tensors = parse_tensors(content)
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(
            f"{url} is not a safetensors file that can be read ({error}). Save or copy it again."
        ) from error
    by_position = {int(name): array for name, array in tensors.items() if name.isdecimal()}
    if sorted(by_position) != list(range(len(tensors))):
        raise InputError(
            f"The order of the tensors in {url} is unknown: they are named "
            f"{printable(', '.join(sorted(tensors)), 100)}. Name them 0, 1, 2 and so on, in the "
            "order of get_weights(). A PyTorch state_dict is for a PyTorch worker's fine_tune_from."
        )
    return [by_position[position] for position in range(len(tensors))]
