"""Get a task's model with the fewest bytes: from what the worker holds, by changes, or whole."""

import logging
from collections.abc import Iterable, Sequence

from sedna_like.errors import DamagedError, InputError
from sedna_like.federated.edge.connection import AggregatorConnection
from sedna_like.federated.edge.prometheus import WorkerMetrics
from sedna_like.transport.chunks import Download
from sedna_like.transport.loop import in_background
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.codec import Codec, codec_for
from sedna_like.weights.packing import PackedModel, Packings, Payload, allocate

logger = logging.getLogger(__name__)


class ModelFetcher:
    """Holds a worker's last global model, and its unfinished downloads.

    It outlives each connection, so that a download goes on from its last good byte.
    """

    def __init__(self, metrics: WorkerMetrics) -> None:
        self._metrics = metrics
        self._held: dict[str, Payload] = {}
        self._downloads: dict[str, Download] = {}

    def hold(self, model: PackedModel) -> None:
        self._held = {part.digest: part for part in (model.changing, model.frozen)}
        self._downloads = {}

    async def fetch(
        self, task: pb.Task, packings: Packings, connection: AggregatorConnection
    ) -> PackedModel | None:
        """Return the task's model, unless the job moves on from it."""
        for part, packing in ((task.changing, packings.changing), (task.frozen, packings.frozen)):
            if part.size != packing.size:
                raise InputError(
                    f"The aggregator offers a model of {part.size} bytes, but this worker's has "
                    f"{packing.size}. Check --aggregator."
                )
        changes = self._changes_to_apply(task)
        self._keep_for(task, changes)
        if changes and not await self._catch_up(task, changes, packings, connection):
            self._keep_for(task, ())
        if connection.is_overtaken(task):
            return None
        lacking = [part for part in (task.changing, task.frozen) if part.digest not in self._held]
        if (fetched := await self._download(lacking, connection)) is None:
            return None
        parts = self._held | {part.digest: part for part in fetched}
        model = PackedModel(packings, parts[task.changing.digest], parts[task.frozen.digest])
        self.hold(model)
        return model

    def _changes_to_apply(self, task: pb.Task) -> Sequence[pb.Change]:
        usable = [i for i, change in enumerate(task.changes) if change.base_digest in self._held]
        if task.changing.digest in self._held or not usable:
            return ()
        return task.changes[usable[-1] :]

    def _keep_for(self, task: pb.Task, changes: Iterable[pb.Change]) -> None:
        """Free what is of no use for this task, before more is allocated."""
        wanted = {task.changing.digest, task.frozen.digest}
        for change in changes:
            wanted |= {change.base_digest, change.payload.digest}
        self._held = {digest: each for digest, each in self._held.items() if digest in wanted}
        self._downloads = {d: each for d, each in self._downloads.items() if d in wanted}

    async def _catch_up(
        self,
        task: pb.Task,
        changes: Sequence[pb.Change],
        packings: Packings,
        connection: AggregatorConnection,
    ) -> bool:
        """Turn the held model into the task's, and say whether that worked."""
        references = [change.payload for change in changes]
        if sum(reference.size for reference in references) > task.changing.size:
            return False
        if (streams := await self._download(references, connection)) is None:
            return False
        base = self._held[changes[0].base_digest]
        try:
            codec = codec_for(task.compression or "strong", packings.changing)
            model = await in_background(_applied, codec, base, streams, task.changing.digest)
        except DamagedError as error:
            logger.warning("Fetching the whole model, as its change is of no use: %s.", error)
            return False
        self._held[model.digest] = model
        return True

    async def _download(
        self, references: Sequence[pb.Payload], connection: AggregatorConnection
    ) -> list[Payload] | None:
        for each in references:
            download = self._downloads.get(each.digest) or Download(each.digest, each.size)
            if download.received == 0 and len(data := each.data) == each.size:
                download.append(data)
                self._metrics.received.inc(len(data))
            self._downloads[each.digest] = download
        downloads = [self._downloads[each.digest] for each in references]
        return [each.payload() for each in downloads] if await connection.fetch(downloads) else None


def _applied(codec: Codec, base: Payload, changes: list[Payload], digest: str) -> Payload:
    model, out = base, allocate(len(base.data))
    for change in changes:
        model = codec.decode_download(change.data, model.data, out)
    if model.digest != digest:
        raise DamagedError("it does not lead to the stored model")
    return model
