"""The files in which a site counts the queries that it has answered for one analysis."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sedna_like.durable import write_file
from sedna_like.errors import DamagedError, SetupError
from sedna_like.federated.edge.state import StateError
from sedna_like.storage import records

_DIGEST_BYTES = 32


@dataclass(frozen=True, kw_only=True)
class _Tag:
    """The content of the file with the random name by which an aggregator knows these rows."""

    format_version: int = 1
    tag: str


@dataclass(frozen=True, kw_only=True)
class _Limit:
    """The content of the file that fixes how many distinct queries the site answers."""

    format_version: int = 1
    queries: int


@dataclass(frozen=True, kw_only=True)
class _Group:
    """The content of the file that names the only sites with whose sums the site's are added."""

    format_version: int = 1
    names: tuple[str, ...]


class Allowance:
    """What a site has given away of one table to one analysis, whatever the job or the process.

    The folder is named after the analysis, its settings and the rows. Only the site's owner renews
    an allowance, by deleting it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[str, Any] = {}
        with self._using_files():
            self.tag = self._fixed("tag", _Tag(tag=secrets.token_hex(8))).tag
            """A random text that changes with the rows, and that says nothing else about them."""
            with suppress(FileExistsError):
                write_file(folder / "queries", [], overwrite=False, mode=0o600)

    def check_group(self, names: tuple[str, ...]) -> None:
        """Raise `SetupError` if the site has had its sums added to those of other sites before."""
        with self._using_files():
            fixed = self._fixed("group", _Group(names=names)).names
        if fixed != names:
            raise self._refusal(
                f"This site has answered this analysis together with {', '.join(fixed)}. A total "
                "over other sites could give away the sums of "
                f"{', '.join(sorted({*fixed} ^ {*names}))}, so ask there first."
            )

    def spend(self, digest: bytes, limit: int) -> None:
        """Count the query with this SHA-256 on disk, unless it has been counted before.

        Raise `SetupError` if it is one too many. The first `limit` holds for good, since it may
        depend on the schema, which the aggregator chooses.
        """
        with self._using_files(), open(self._folder / "queries", "r+b", opener=_appending) as file:
            limit = min(limit, self._fixed("limit", _Limit(queries=limit)).queries)
            answered = file.read()
            # A digest that a crash has cut short was never answered, and is not counted.
            if digest not in answered:
                if len(answered) // _DIGEST_BYTES >= limit:
                    raise self._refusal(
                        f"This site has answered the {limit:,} distinct queries that this analysis "
                        "may need, and is asked another. That happens if the analysis is run "
                        "again after another site's rows or the job's schema have changed."
                    )
                file.write(digest)
                file.flush()
            os.fsync(file.fileno())

    def _refusal(self, problem: str) -> SetupError:
        return SetupError(
            f"{problem} To allow a new run, delete this analysis's folder at the site, and restart "
            "the aggregator and the worker.",
            private=f"The folder is {self._folder}.",
        )

    def _fixed(self, name: str, record: records.Record) -> records.Record:
        """Return the record in the file `name`, which is `record` unless the file exists."""
        if name not in self._read:
            path = self._folder / f"{name}.json"
            with suppress(FileExistsError):
                write_file(path, [records.encode(record)], overwrite=False, mode=0o600)
            self._read[name] = records.decode(path.read_bytes(), type(record), path.name)
        fixed: records.Record = self._read[name]
        return fixed

    @contextmanager
    def _using_files(self) -> Iterator[None]:
        try:
            yield
        except (OSError, DamagedError) as error:
            cause = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
            raise StateError(
                f"Cannot count the analysis's queries in {self._folder}: {cause}. The site answers "
                "none without that. Repair the folder, or give --state-dir one that can be written."
            ) from error


def _appending(path: str, flags: int) -> int:
    """Open a file that must exist, such that two workers' writes cannot overwrite each other."""
    return os.open(path, flags | os.O_APPEND)
