"""The centre's part in an analysis: add up the sites' sums, and take the analysis's next step."""

import time
from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sedna_like.analyses.base import (
    Analysis,
    Result,
    create_analysis,
    decode_request,
    encode_request,
    name_of,
    settings_of,
)
from sedna_like.analyses.packed_sums import PackedSums
from sedna_like.errors import InputError, blamed_on
from sedna_like.federated.logic.analysis import AnalysisRound
from sedna_like.federated.queries import MAX_REQUEST_BYTES
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.settings.policy import SMALLEST_GROUP
from sedna_like.storage.analysis_record import AnalysisRecord, described, stored_table
from sedna_like.storage.records import Manifest
from sedna_like.transport.loop import in_background
from sedna_like.weights.layout import Array, Layout


def analysis_with(given: object, hyperparameters: object) -> Analysis:
    """Create an aggregator's analysis, whose settings are the job's `hyperparameters`."""
    if not isinstance(hyperparameters, Mapping | None):
        raise InputError(
            "An analysis has no rounds, so it takes no function as hyperparameters. Give its "
            "settings with --param, or as a dict."
        )
    return create_analysis(given, hyperparameters or {})


def with_analysis(job: Any) -> Any:
    """Return an `Aggregator` with its `analysis` as an object, and with masks if they can work."""
    if job.analysis is None:
        return job
    analysis = analysis_with(job.analysis, job.hyperparameters)
    is_masked = job.workers >= SMALLEST_GROUP
    return replace(job, analysis=analysis, hyperparameters=None, secure_aggregation=is_masked)


def check_same_analysis(manifest: Manifest, settings: AggregatorSettings, url: str) -> None:
    """Raise `InputError` unless a stored job is the analysis of `settings`, or neither is one."""
    given: object = settings.analysis
    wanted = (name_of(given), settings_of(given)) if isinstance(given, Analysis) else None
    stored = manifest.analysis and (manifest.analysis.name, manifest.analysis.settings)
    if wanted != stored:
        held = f"the analysis {described(*stored)}" if stored else "a job that is no analysis"
        raise InputError(f"{url} holds {held}. Start a new job with another --job or --store.")


class Centre:
    """Runs an analysis's `steps`. The totals pass through its memory, and are never stored."""

    def __init__(self, round: AnalysisRound) -> None:
        self.record: AnalysisRecord | None = None
        """What the store is to hold of the finished analysis, besides its `tensors`."""
        self.tensors: list[Array] = []
        self._round, self._analysis = round, round.analysis
        self._steps: Generator[Any, Any, Any] | None = None
        self._packing: PackedSums

    @property
    def has_turn(self) -> bool:
        return self._round.is_centres_turn

    async def take_turn(self) -> None:
        """Step from the sites' answers to the next request, or to the result."""
        outcome = await in_background(self._step)
        if isinstance(outcome, Layout):
            self._round.finish(outcome, time.monotonic())
        else:
            self._round.ask(outcome, self._packing.size)

    def _step(self) -> bytes | Layout:
        analysis, round, schema, total = self._analysis, self._round, self._round.schema, None
        assert schema is not None
        min_count = max(site.min_count for site in round.sites.values())
        with blamed_on("The analysis", "at the aggregator"):
            if self._steps is None:
                self._steps = analysis.steps(schema, min_count)
            else:
                total = self._packing.unpack(
                    self._packing.add(each.data.data for each in round.answers)
                )
                if total is None:
                    raise InputError(
                        "The sites' masks do not cancel, so a site's sums are corrupted. Check "
                        "that all sites run one release of sedna_like, and start the job again."
                    )
            try:
                request = encode_request(self._steps.send(total))
            except StopIteration as end:
                return self._finish(end.value, min_count)
            if len(round.requests) >= analysis.max_queries(schema):
                raise InputError("The analysis asks more queries than its max_queries() allows.")
            if len(request) > MAX_REQUEST_BYTES:
                raise InputError(
                    f"A request of the analysis takes {len(request):,} bytes, but the limit is "
                    f"{MAX_REQUEST_BYTES:,}. Use fewer columns, or smaller settings."
                )
            self._packing = PackedSums(analysis.zeros(decode_request(analysis, request), schema))
        return request

    def _finish(self, result: object, min_count: int) -> Layout:
        round = self._round
        if not isinstance(result, Result):
            raise InputError("The analysis's steps() must end with `return self.Result(table)`.")
        self.record = AnalysisRecord(
            name=name_of(self._analysis),
            settings=settings_of(self._analysis),
            sites=tuple(round.sites),
            is_masked=len(round.sites) >= SMALLEST_GROUP,
            min_count=min_count,
            queries=len(round.requests),
            table=stored_table(result.table),
            notes=dict(result.notes),
        )
        # Every round has a tensor, so a result that is no model gets an empty one.
        tensors = result.tensors or {"nothing": np.zeros(0)}
        self.tensors = [np.asarray(tensor) for tensor in tensors.values()]
        return Layout.of(self.tensors, names=list(tensors))
