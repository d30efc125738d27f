"""The last good version of a model, on the device's own disk."""

import secrets
from contextlib import suppress
from pathlib import Path

from sedna_like.errors import UnavailableError
from sedna_like.models.records import ModelVersion, Reference, check_content
from sedna_like.storage.folder import FolderStore
from sedna_like.storage.versioned import decode, encode


class ModelCache:
    """One file, which is replaced whole: a line with the version's record, and then its bytes."""

    def __init__(self, folder: str | Path, reference: Reference) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._store = FolderStore(self._folder)
        self._key = f"{reference}.model"

    def read(self) -> tuple[ModelVersion, bytes] | None:
        stored = self._store.read(self._key)
        if stored is None:
            return None
        record, _, content = stored.tobytes().partition(b"\n")
        version = decode(record, ModelVersion, self._store.url(self._key))
        check_content(version, content)
        return version, content

    def write(self, version: ModelVersion, content: bytes) -> None:
        draft = self._folder / f"{self._key}.{secrets.token_hex(4)}.draft"
        try:
            for abandoned in self._folder.glob(f"{self._key}.*.draft"):
                abandoned.unlink(missing_ok=True)
            self._store.put(draft.name, [encode(version), content])
            # Another process with this folder may have swept the draft away, to write its own.
            with suppress(FileNotFoundError):
                draft.replace(self._folder / self._key)
        except OSError as error:
            raise UnavailableError(f"Cannot write in {self._folder}: {error.strerror}.") from error
