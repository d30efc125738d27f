"""A command's flags, read from a TOML file."""

from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Any

from cyclopts import App, ArgumentCollection, UnknownOptionError
from cyclopts.config import Dict

from sedna_like.errors import InputError, printable

_ONLY_AS_FLAGS = {"config", "debug", "log-format", "outcome-file"}


class ConfigFile:
    """Reads a command's flags from the TOML file of `--config`. An unknown key is an error."""

    def __init__(self, path: Path) -> None:
        from sedna_like.data.readers.files import read_toml  # Late, to keep --help quick.

        self._path = path
        remedy = 'Write a line for each flag, such as min_count = 10 or label = "diagnosis".'
        keys = read_toml(str(path), remedy)
        self._flags = {key.replace("_", "-"): _as_flag(value) for key, value in keys.items()}
        if len(self._flags) < len(keys):
            raise InputError(f"{path} has one key twice, with '_' and with '-'. Remove one.")
        if early := _ONLY_AS_FLAGS & self._flags.keys():
            raise InputError(f"{path} cannot hold --{min(early)}. Give it on the command line.")

    def __call__(self, app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
        # Under the command's name. At the top, cyclopts would skip `aggregator`, as a command.
        nested = reduce(lambda inner, name: {name: inner}, reversed(commands), self._flags)
        try:
            Dict(nested, source=str(self._path))(app, commands, arguments)
        except UnknownOptionError as error:
            # cyclopts names the key by its place in `nested`, as in "[worker][min-cuont]".
            key = printable((error.token.keyword or "").rpartition("[")[2].removesuffix("]"))
            near = get_close_matches(f"--{key}", [each.name for each in arguments], 1, 0.8)
            raise InputError(
                f"{self._path} sets --{key}, but `sedna-like {' '.join(commands)}` has no such "
                + (f"flag. Did you mean {near[0]}?" if near else "flag. Remove that key.")
            ) from error


def _as_flag(value: Any) -> Any:
    """Convert a value from the `--config` TOML file to the form that its command-line flag takes.

    A table, such as [param], becomes a list of KEY=VALUE strings. Other values stay as they are.
    """
    if isinstance(value, dict):
        return [f"{key}={each!r}" for key, each in value.items()]
    return value
