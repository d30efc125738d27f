"""Read site.toml, in which a site names its hub, and its data sets with their policies."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_origin

import msgspec

from sedna_like.data.readers.files import read_toml
from sedna_like.errors import InputError, printable
from sedna_like.settings.address import Address
from sedna_like.settings.backend import BackendSettings
from sedna_like.settings.checks import check_count, check_name
from sedna_like.settings.peers import WorkerSettings
from sedna_like.settings.policy import PolicySettings
from sedna_like.settings.reading import ReadingSettings
from sedna_like.transport.credentials import worker_name_in

FORMAT_VERSION = 1
DEFAULT_MAX_JOBS = 2


def _types_of(settings: Any) -> dict[str, Any]:
    return {field.name: field.type for field in fields(settings)}


_SITE_KEYS = {
    "format_version": int,
    "hub": str,
    "tls_dir": str,
    "insecure": bool,
    "name": str,
    "max_jobs": int,
    "data": dict[str, dict[str, Any]],
}
_DATA_KEYS = {
    **_types_of(ReadingSettings),
    **_types_of(PolicySettings),
    **_types_of(BackendSettings),
    **dict.fromkeys(("train_data", "valid_data", "ledger"), str),
    "label": str | list[str],
    "missing": str | float,
    "start_afresh": _types_of(WorkerSettings)["start_afresh"],
}
# Each job has its own audit log and starting model, and its hyperparameters are always locked.
del _DATA_KEYS["audit_log"], _DATA_KEYS["fine_tune_from"], _DATA_KEYS["lock_params"]
# The first branch passes over a quoted command, whose flags are its own.
_FLAG = re.compile(
    r"`sedna-like [^`]*`|(?<![\w-])--(?P<flag>[a-z-]+)"
    r"(?: (?P<value>state|ledger|statistics|metrics|label|windows-1252)\b)?"
)


@dataclass(frozen=True, kw_only=True)
class DataSet:
    """One of a site's data sets: its files, how they are read, and what may leave of them."""

    name: str
    train_data: str | None
    valid_data: str | None
    reading: ReadingSettings
    policy: PolicySettings
    backend: BackendSettings
    start_afresh: tuple[str, ...]

    @property
    def ledger(self) -> Path | None:
        """The ledger of the data set's privacy budget, or None if no job can spend from one."""
        ledger = self.policy.ledger
        return Path(ledger).resolve() if ledger and self.train_data else None


@dataclass(frozen=True, kw_only=True)
class SiteConfig:
    """The contents of a site's site.toml, checked, and with every path absolute."""

    name: str
    hub: str
    tls_dir: str | None
    insecure: bool
    max_jobs: int
    data: dict[str, DataSet]


def read_config(folder: Path) -> SiteConfig:
    """Read site.toml in `folder`. Raise `InputError` for any key or value that is not right."""
    path = folder / "site.toml"
    keys = read_toml(
        str(path),
        'Write a line for each setting, such as hub = "fl.example.org:7363". Put a path with '
        "backslashes in 'single quotes'.",
    )
    try:
        return _config_of(folder, keys)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def in_site_terms(message: str) -> str:
    """Return a message that was written for a plain worker, with site.toml's keys for its flags."""

    def replaced(found: re.Match[str]) -> str:
        key, value = (found["flag"] or "").replace("-", "_"), found["value"]
        if key not in _SITE_KEYS | _DATA_KEYS:
            return found[0]
        return f'`{key} = "{value}"` in site.toml' if value else f"site.toml's `{key}`"

    pasted = r"(?m)^Where a flag can settle.*\n.*"
    return _FLAG.sub(replaced, re.sub(pasted, "These settings are keys of site.toml.", message))


def _config_of(folder: Path, keys: Mapping[str, Any]) -> SiteConfig:
    if (version := keys.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(
            f"Its format_version is {printable(repr(version), 40)}, but this release reads "
            f"{FORMAT_VERSION}. Upgrade sedna_like."
        )
    given = _checked(keys, _SITE_KEYS)
    if "hub" not in given:
        raise InputError('It names no hub. Begin it with a line such as hub = "HOST:PORT".')
    Address.parse(given["hub"], "hub")
    check_count(max_jobs := given.get("max_jobs", DEFAULT_MAX_JOBS), "max_jobs", 1, 1_000)
    data = {}
    for name, table in given.get("data", {}).items():
        check_name(name, "data set")
        try:
            data[name] = _data_set_of(folder, name, _checked(table, _DATA_KEYS))
        except InputError as error:
            raise InputError(f"In [data.{name}]: {error}") from error
    if not data:
        raise InputError("It offers no data. Add a table such as [data.heart], with train_data.")
    _check_ledgers(folder, list(data.values()))
    tls_dir = _located(folder, given.get("tls_dir"))
    if not (name := given.get("name", worker_name_in(tls_dir) if tls_dir else "")):
        raise InputError("It does not name the site. Give tls_dir, or without TLS, give name.")
    check_name(name, "site")
    return SiteConfig(
        name=name,
        hub=given["hub"],
        tls_dir=tls_dir,
        insecure=given.get("insecure", False),
        max_jobs=max_jobs,
        data=data,
    )


def _checked(table: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """Return a TOML table's values in their `types`, by keys in which '-' has become '_'."""
    checked = {}
    for written, value in table.items():
        if (key := written.replace("-", "_")) not in types:
            raise InputError(f"There is no setting '{printable(written, 80)}'. {_hint(key, types)}")
        if key in checked:
            raise InputError(f"{key} is given twice, with '_' and with '-'. Remove one.")
        is_one_of_many = isinstance(value, str) and get_origin(types[key]) is tuple
        try:
            checked[key] = msgspec.convert([value] if is_one_of_many else value, types[key])
        except msgspec.ValidationError as error:
            advice = " Put each data set under a heading such as [data.heart]." * (key == "data")
            raise InputError(f"{key} is {printable(repr(value), 80)}. {error}.{advice}") from error
    return checked


def _hint(key: str, types: Mapping[str, Any]) -> str:
    if key in _SITE_KEYS:
        return "It belongs at the top of the file, above the first [data.NAME]."
    if key in _DATA_KEYS:
        return "It belongs to a data set, under its [data.NAME]."
    near = get_close_matches(key.lower(), types, 1, 0.8)
    return f"Did you mean {near[0]}?" if near else "Remove it."


def _data_set_of(folder: Path, name: str, given: dict[str, Any]) -> DataSet:
    if not (given.get("train_data") or given.get("valid_data")):
        raise InputError("Give train_data, or valid_data alone for a site that only evaluates.")
    if "epsilon" in given:
        given.setdefault("ledger", f"ledgers/{name}.ledger")
    for key in given.keys() & {"train_data", "valid_data", "ledger"}:
        given[key] = _located(folder, given[key])
    if "missing" in given:
        given["missing"] = str(given["missing"])

    def settings(kind: Any) -> Any:
        return kind(**{key: given[key] for key in given.keys() & _types_of(kind).keys()})

    return DataSet(
        name=name,
        train_data=given.get("train_data"),
        valid_data=given.get("valid_data"),
        reading=settings(ReadingSettings),
        policy=settings(PolicySettings),
        backend=settings(BackendSettings),
        start_afresh=given.get("start_afresh", ()),
    )


def _located(folder: Path, path: str | None) -> str | None:
    """Return a path of site.toml as an absolute one, starting from its folder. A URL stays."""
    if not path or "://" in path:
        return path or None
    if "\0" in path:
        raise InputError(f"The path '{printable(path, 200)}' holds a zero byte. Remove it.")
    try:
        return str(folder / Path(path).expanduser())
    except RuntimeError:
        raise InputError(f"The path '{printable(path, 200)}' names no user's home.") from None


def _check_ledgers(folder: Path, data: list[DataSet]) -> None:
    """Raise `InputError` if the same rows could be given their privacy budget a second time."""
    first: dict[Path, DataSet] = {}
    for each in (each for each in data if each.ledger):
        other = first.setdefault(Path(str(each.train_data)).resolve(), each)
        if other.ledger != each.ledger:
            raise InputError(
                f"The data sets {other.name} and {each.name} have one file, so each would spend "
                "the budget of the same rows. Give both the same `ledger`."
            )
    named = {each.ledger: each.name for each in data if each.ledger}
    unused = sorted({path.resolve() for path in folder.glob("ledgers/*.ledger")} - named.keys())
    if unused and (new := [name for ledger, name in named.items() if not ledger.exists()]):
        raise InputError(
            f"The data set {new[0]} would start a new ledger, while none uses {unused[0]}. If it "
            "has the same rows under a new name, give that file as its `ledger`. Otherwise move "
            "the file out of that folder, and keep it."
        )
