"""Run an analysis in memory, with the encodings and the limits of a job, but without a network."""

from collections.abc import Sequence
from typing import Any

from sedna_like.analyses.base import Analysis, Result, decode_request, encode_request
from sedna_like.analyses.packed_sums import PackedSums
from sedna_like.analyses.rows import site_rows, table_of
from sedna_like.data import Schema
from sedna_like.data.schema.agreement import agree
from sedna_like.data.schema.description import describe


def schema_for(analysis: Analysis, sites: Sequence[Any]) -> Schema:
    """Return the schema on which sites agree if none holds back a category."""
    return agree({str(i): describe(table_of(analysis, data)) for i, data in enumerate(sites)})


def run(
    analysis: Analysis,
    sites: Sequence[Any],
    schema: Schema | None = None,
    *,
    min_count: int = 1,
    forgetful: bool = False,
) -> Result:
    """Return the result over `sites`. A `forgetful` site loses its cache before every request."""
    schema = schema or schema_for(analysis, sites)
    tables = [site_rows(analysis, data, schema) for data in sites]
    steps, total = analysis.steps(schema, min_count), None
    for _ in range(analysis.max_queries(schema) + 1):
        try:
            request = decode_request(analysis, encode_request(steps.send(total)))
        except StopIteration as end:
            return end.value
        packing, answers = PackedSums(analysis.zeros(request, schema)), []
        for rows in tables:
            if forgetful:
                rows.cache.clear()
            answers.append(packing.pack(analysis.sums(rows, request)))
            rows.earlier.append(request)
        total = packing.unpack(packing.add(answers))
    raise AssertionError("The analysis asks more than its max_queries.")
