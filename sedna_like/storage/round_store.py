"""Read and write a job's rounds in a store. Only this module knows their keys.

JOB/rounds/ROUND-GENERATION.json           manifests, created only if absent
JOB/evaluations/ROUND-GENERATION.json      evaluation records, likewise
JOB/baselines/ROUND-GENERATION.json        a simulation's baselines, likewise
JOB/privacy/NUMBER.json                    the charges of site-level privacy, likewise
JOB/record/NUMBER.json                     the changes to the job's record, likewise
JOB/objects/ROUND-GENERATION-RANDOM.safetensors
                                           tensors, under keys that are never reused
"""

import json
import logging
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, takewhile
from typing import Any, TypeVar

import numpy as np
import safetensors

from sedna_like.errors import DamagedError, JobError
from sedna_like.storage.job_record import RecordEntry, RecordLog
from sedna_like.storage.records import (
    BaselinesRecord,
    Enrolment,
    EvaluationRecord,
    Manifest,
    Record,
    RosterBase,
    SiteCharge,
    StoredObject,
    Versioned,
    encode,
    read_record,
)
from sedna_like.storage.store import Store, check_conditional_writes, folders_with
from sedna_like.weights.layout import DTYPES, Array
from sedna_like.weights.packing import Bytes, ModelPacking, PackedModel, Packing, Payload, allocate

logger = logging.getLogger(__name__)
T = TypeVar("T")

_ALIGNMENT = 64
_CHEAP_ROSTER_ENTRIES = 100
_MANIFEST_KEY = re.compile(r"/(\d{8})-(\d{3,})\.json$")
_ENTRY_KEY = re.compile(r"/\d{8}\.json$")
_OBJECT_KEY = re.compile(r"objects/(\d{8})-(\d{3,})-[0-9a-f]+\.safetensors")


def new_key(round: int, generation: int) -> str:
    return f"objects/{round:08d}-{generation:03d}-{secrets.token_hex(8)}.safetensors"


def new_object(round: int, generation: int, payload: Payload) -> StoredObject:
    return StoredObject(new_key(round, generation), payload.digest)


def unless_damaged(read: Callable[..., T], *arguments: Any) -> T | None:
    """Return `read(*arguments)`, or log a warning and return None if the stored record is damaged.

    Records are never replaced, so one damaged record must not hide the intact ones for good.
    """
    try:
        return read(*arguments)
    except DamagedError as error:
        logger.warning("%s", error)
        return None


class RoundStore:
    """The reader and writer of one job's checkpoints in a folder or an S3 bucket.

    For each round it stores the weights, a JSON record of the round (its manifest), and the
    evaluation results.
    """

    def __init__(self, store: Store, job: str) -> None:
        self._store = store
        self._job = job
        self._next_entry: int | None = None
        """The number of the next change to the job's record, once the store has been listed."""

    def url(self, key: str = "") -> str:
        return self._store.url(f"{self._job}/{key}")

    def check_writable(self) -> None:
        """Raise unless the store can be written and supports create-if-absent. Call it early."""
        check_conditional_writes(self._store, f"{self._job}/objects")

    def generations(self) -> dict[int, int]:
        """Return the generation of each stored round, by round number in ascending order.

        A round's generation is how often it has been redone because its stored model was damaged.
        It is usually 0.
        """
        matches = map(_MANIFEST_KEY.search, self._store.keys(f"{self._job}/rounds"))
        return dict(sorted((int(match[1]), int(match[2])) for match in matches if match))

    def jobs_in_store(self) -> list[str]:
        return folders_with(self._store, "rounds", _MANIFEST_KEY)

    def object_keys(self) -> set[str]:
        keys = self._store.keys(f"{self._job}/objects")
        return {key.removeprefix(f"{self._job}/") for key in keys}

    def manifest(self, round: int, generation: int) -> Manifest:
        key = self._key("rounds", round, generation)
        manifest, url = read_record(self._store, key, Manifest), self._store.url(key)
        if manifest is None:
            raise DamagedError(f"{url} is missing.")
        if (manifest.round, manifest.generation) != (round, generation):
            raise DamagedError(f"{url} is damaged: it describes round {manifest.round}.")
        return manifest

    def manifests(self, *, only_loadable: bool = False) -> Iterator[Manifest]:
        """Yield each round's manifest in order, one at a time, and skip those that are damaged.

        `only_loadable` also skips the rounds whose tensors have been pruned.
        """
        generations = self.generations()
        # The objects are listed second, so that those of a round committed meanwhile are included.
        present = self.object_keys() if only_loadable else None
        for place in generations.items():
            manifest = unless_damaged(self.manifest, *place)
            if manifest and (present is None or {o.key for o in manifest.objects} <= present):
                yield manifest

    def evaluation(self, manifest: Manifest) -> EvaluationRecord | None:
        return self._read("evaluations", manifest, EvaluationRecord)

    def baselines(self, manifest: Manifest) -> BaselinesRecord | None:
        return self._read("baselines", manifest, BaselinesRecord)

    def charges(self) -> list[SiteCharge]:
        """Read the job's `SiteCharge` records, each an expense from its site-level privacy budget.

        They are numbered from 0, and are read in order until a number is missing.
        """
        records = (
            read_record(self._store, self._charge_key(number), SiteCharge) for number in count()
        )
        return list(filter(None, takewhile(bool, records)))

    def record_log(self, last: Manifest) -> RecordLog:
        """Read the changes to the record of the job whose last stored round is `last`."""
        entries = (
            unless_damaged(read_record, self._store, key, RecordEntry) for key in self._entry_keys()
        )
        # A job that was interrupted before round 0 has left entries under another id.
        own = [entry for entry in entries if entry and entry.job_id == last.job_id]
        # A round that has been redone has entries of its own.
        redone = self.generations() if own else {}
        kept = tuple(entry for entry in own if entry.generation >= redone.get(entry.round, 0))
        return RecordLog(kept, last.round, last.settings)

    def add_to_record(self, entry: RecordEntry) -> None:
        """Store a change to the job's record, under the first free number after all others."""
        if self._next_entry is None:
            keys = self._entry_keys()
            self._next_entry = int(keys[-1][-13:-5]) + 1 if keys else 0
        for number in count(self._next_entry):
            if self._store.create(f"{self._job}/record/{number:08d}.json", encode(entry)):
                self._next_entry = number + 1
                return

    def _entry_keys(self) -> list[str]:
        return sorted(filter(_ENTRY_KEY.search, self._store.keys(f"{self._job}/record")))

    def _read(self, folder: str, manifest: Manifest, kind: type[Record]) -> Record | None:
        return read_record(
            self._store, self._key(folder, manifest.round, manifest.generation), kind
        )

    def model(self, manifest: Manifest) -> PackedModel:
        packings = ModelPacking(manifest.layout)
        return PackedModel(
            packings,
            self.payload(manifest.changing, packings.changing),
            self.payload(manifest.frozen, packings.frozen),
        )

    def put(self, key: str, packing: Packing, parts: Iterable[memoryview]) -> None:
        header = header_of(packing)
        whole: Iterable[bytes | memoryview] = chain([header], parts)
        if isinstance(parts, list):  # a list can be checksummed, and sent again
            whole = list(whole)
        self._store.put(f"{self._job}/{key}", whole, len(header) + packing.size)

    def delete(self, key: str) -> None:
        self._store.delete(f"{self._job}/{key}")

    def prune(self, recent: Sequence[Manifest], keeps: Callable[[int], bool]) -> None:
        """Delete the stored weights of each round for whose number `keeps` returns False.

        Also delete stray tensor files: those that were written for one of the `recent` rounds, but
        are not named in its manifest. Manifests and evaluations are never deleted.
        """
        kept = (manifest for manifest in recent if keeps(manifest.round))
        referenced = {stored.key for manifest in kept for stored in manifest.objects}
        decided = {(manifest.round, manifest.generation) for manifest in recent}
        last = max(manifest.round for manifest in recent)
        for match in filter(None, map(_OBJECT_KEY.fullmatch, self.object_keys() - referenced)):
            round, generation = int(match[1]), int(match[2])
            # A later round's object may be about to be committed, by an aggregator that wins.
            if round <= last and ((round, generation) in decided or not keeps(round)):
                self.delete(match[0])

    def discard(self, manifest: Manifest) -> None:
        """Delete the job's last round from the store, with its evaluation and its tensors."""
        for folder in ("evaluations", "rounds"):
            self._store.delete(self._key(folder, manifest.round, manifest.generation))
        for stored in manifest.objects:
            self.delete(stored.key)

    def clear_drafts(self) -> None:
        """Delete the job's leftover temporary files, whose names end in .draft, from its store.

        A process leaves such a file if it is killed while it checks that the store is writable.
        Stores that the first release of sedna_like wrote may hold them too.
        """
        for folder in ("rounds", "evaluations", "objects"):
            for key in self._store.keys(f"{self._job}/{folder}"):
                if key.endswith(".draft"):
                    self._store.delete(key)

    def commit(self, manifest: Manifest) -> None:
        """Commit a finished round by storing its manifest, the JSON record that describes it.

        Readers see the round only from then on. The tensor files that the manifest refers to must
        be stored before this call.
        """
        self._create(self._key("rounds", manifest.round, manifest.generation), manifest)

    def record(self, manifest: Manifest, evaluation: EvaluationRecord) -> None:
        self._create(self._key("evaluations", manifest.round, manifest.generation), evaluation)

    def record_baselines(self, manifest: Manifest, baselines: BaselinesRecord) -> None:
        self._create(self._key("baselines", manifest.round, manifest.generation), baselines)

    def charge(self, number: int, charge: SiteCharge) -> None:
        self._create(self._charge_key(number), charge)

    def _create(self, key: str, record: Versioned) -> None:
        if not self._store.create(key, encode(record)):
            raise JobError(
                f"Another aggregator is running job '{self._job}': it stored "
                f"{self._store.url(key)} first. This one stops, and has overwritten nothing. "
                "Run one aggregator for each job."
            )

    def payload(self, stored: StoredObject | None, packing: Packing) -> Payload:
        if stored is None:
            if packing.size:
                raise DamagedError(f"A manifest in {self.url()} lacks one of its objects.")
            return Payload.of(allocate(0))
        content = self._store.read(f"{self._job}/{stored.key}")
        return payload_of(content, packing, stored.digest, self.url(stored.key))

    def _charge_key(self, number: int) -> str:
        return f"{self._job}/privacy/{number:08d}.json"

    def _key(self, folder: str, round: int, generation: int) -> str:
        return f"{self._job}/{folder}/{round:08d}-{generation:03d}.json"


class RosterWriter:
    """A helper that shortens the list of workers in each round's stored record (its manifest).

    It remembers the last manifest with the full list, so that later ones need hold only the changes
    to that list.
    """

    def __init__(self) -> None:
        self._whole: Manifest | None = None

    def shortened(self, manifest: Manifest) -> Manifest:
        """Return a round's record, `manifest`, with its list of workers cut down to the changes.

        The changes are those since the last manifest that has the full list. If that would save
        little space, return `manifest` unchanged.
        """
        whole, enrolled = self._whole, manifest.enrolled
        # So many entries cost little beside the rest of a manifest.
        cheap = len(manifest.participants) + _CHEAP_ROSTER_ENTRIES
        if whole and len(enrolled) > cheap:
            changed = {n: each for n, each in enrolled.items() if whole.enrolled.get(n) is not each}
            changed = {n: each for n, each in changed.items() if whole.enrolled.get(n) != each}
            removed = tuple(sorted(whole.enrolled.keys() - enrolled.keys()))
            if len(changed) + len(removed) <= cheap:
                base = RosterBase(whole.round, whole.generation, removed)
                return replace(manifest, enrolled=changed, roster_base=base)
        self._whole = manifest
        return manifest


def read_roster(store: RoundStore, manifest: Manifest) -> dict[str, Enrolment]:
    """Return all the workers that had been admitted to the job at a stored round, by name.

    If the round's record, `manifest`, lists only the changes since an earlier round, the earlier
    round's list is read from `store` and merged with them.
    """
    if (base := manifest.roster_base) is None:
        return manifest.enrolled
    try:
        earlier = store.manifest(base.round, base.generation).enrolled
    except DamagedError as error:
        logger.warning("%s Workers rejoin as new, so the next sample may differ.", error)
        return manifest.enrolled
    return {name: earlier[name] for name in earlier.keys() - set(base.removed)} | manifest.enrolled


def header_of(packing: Packing) -> bytes:
    """Return the header that turns a model's packed weights into a safetensors file.

    Each tensor is named by its position in the model. The header is built by hand because the
    packed bytes can follow it as they are, whereas the safetensors library would copy the model
    twice.
    """
    entries = {
        f"{position:05d}": {
            "dtype": _dtype_code(place.dtype.name),
            "shape": packing.layout.tensors[position].shape,
            "data_offsets": (place.offset, place.offset + place.nbytes),
        }
        for position, place in packing.places.items()
    }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def payload_of(content: Bytes | None, packing: Packing, digest: str, url: str) -> Payload:
    """Return the packed weights in a stored safetensors file, after checking that it is intact.

    Raise `DamagedError` if the file is missing, if its header does not match `packing`, or if the
    weights' checksum is not `digest`.
    """
    if content is None:
        raise DamagedError(f"{url} is missing: it was pruned or deleted.")
    header = header_of(packing)
    payload = Payload.of(content[len(header) :])
    intact = content[: len(header)].tobytes() == header and len(payload.data) == packing.size
    if not intact or payload.digest != digest:
        raise DamagedError(f"{url} is damaged: it does not match its manifest's digest and layout.")
    return payload


def parse_tensors(content: bytes) -> dict[str, Array]:
    """Read a safetensors file's tensors by name. Unlike the library's loader, it takes bfloat16."""
    names = {_dtype_code(name): name for name in DTYPES}
    return {
        name: np.frombuffer(found["data"], DTYPES[names[found["dtype"]]]).reshape(found["shape"])
        for name, found in safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    }


def _dtype_code(name: str) -> str:
    for word, code in (("bfloat", "BF"), ("float", "F"), ("uint", "U"), ("int", "I")):
        if name.startswith(word):
            return code + name.removeprefix(word)
    return "BOOL"
