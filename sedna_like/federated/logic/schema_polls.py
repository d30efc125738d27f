"""The series of queries by which a new job works out its data schema from the first sites."""

import math
from collections.abc import Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from sedna_like.data import Schema
from sedna_like.data.names import key_of, listed
from sedna_like.data.schema.agreement import agree, inherited, mismatch, with_scaling
from sedna_like.data.schema.description import MAX_DESCRIPTION_BYTES, Description, too_large
from sedna_like.errors import InputError, JobError
from sedna_like.federated.logic.roster import Admission, Applicant
from sedna_like.federated.masking import split_into_groups
from sedna_like.federated.queries import (
    COLUMNS_PER_QUERY,
    ColumnQuery,
    DescriptionQuery,
    MaskedQuery,
    Query,
    Vote,
    add_sums,
)
from sedna_like.settings.peers import MAX_WORKERS, AggregatorSettings
from sedna_like.settings.policy import SMALLEST_GROUP

Polls = Generator[dict[str, Query], dict[str, Any], Any]
"""The type of a generator that runs a series of queries about the sites' data. It yields a dict of
queries by site name, and receives the dict of answers through `send`."""
Averages = dict[tuple[str | int, bool], float]
"""The type of a cache of the data columns' means and variances over all sites. The key (column,
False) gives a column's mean, and (column, True) its variance."""


def settle_schema(
    admission: Admission,
    sites: dict[str, Applicant],
    settings: AggregatorSettings,
    known: Averages,
) -> Polls:
    """Work out the job's data schema, and set it as `admission.schema`.

    This generator yields queries to the sites for the parts that the user has not declared. If it
    has to refuse some sites, it sets no schema, and must be run again without those sites.
    """
    declared, standardize = admission.declared, settings.standardize
    if settings._only_validates and standardize and not declared.mean:
        raise InputError(
            "With 0 rounds, initial_model is evaluated as it was trained, and it has no scaling. "
            "Leave out --standardize, or give the scaling that it was trained with as --schema."
        )
    if settings._only_validates and (declared.columns or declared.mean or declared.images):
        admission.schema = declared  # Nothing is trained, so no site can add to the model's schema.
        return
    is_inherited = settings.schema is None and settings.rounds > 0
    may_ask = not settings.site_epsilon
    classes = may_ask and (not declared.classes or (is_inherited and not settings.classes))
    yield _describe(sites, DescriptionQuery(may_ask and not declared.columns, classes))
    if is_inherited:
        told, keeps = _descriptions(sites).values(), bool(settings.classes)
        declared = inherited(declared, told, standardize=standardize, keeps_classes=keeps)
        if standardize and declared.columns and not declared.mean:
            raise InputError(
                "initial_model was trained on unscaled columns, so its weights do not suit scaled "
                "ones. Leave out --standardize. To scale them all the same, also give that model "
                "as --schema."
            )
        if admission.declared.columns and not declared.columns:
            yield _describe(sites, DescriptionQuery(may_ask, classes))
    described = _descriptions(sites)
    schema = agree(described, declared, standardize=standardize)
    if settings.site_epsilon:
        has_classes = any(each.text_labels for each in described.values())
        _check_all_declared(schema, admission.declared, has_classes=has_classes)
    # A schema that outgrew a message would shut out every site, and not only the largest.
    size = len(msgspec.json.encode(replace(schema, mean=(), deviation=())))
    if size > MAX_DESCRIPTION_BYTES >= len(msgspec.json.encode(declared)):
        sent = {name: each.description_votes or each.description for name, each in sites.items()}
        largest = max(sorted(sites), key=lambda name: len(msgspec.json.encode(sent[name])))
        admission.refuse(largest, too_large("with its labels, the job's schema would take", size))
        return
    if standardize and not declared.mean:
        # A relay is always asked, and leaves out those of its sites that do not fit.
        fitting = {
            name: site
            for name, site in sorted(sites.items())
            if site.is_relay or not mismatch(site.description, schema)
        }
        if settings.secure_aggregation and len(fitting) < min(SMALLEST_GROUP, len(sites)):
            for name in sites.keys() - set(fitting):
                admission.refuse(name, f"{mismatch(sites[name].description, schema)}.")
            return
        is_masked = settings.secure_aggregation
        if is_masked:
            fitting = {n: s for n, s in fitting.items() if "statistics" not in s.sharing.withheld}
            is_masked = _needs_masks(fitting)
        schema = yield from _scaled(schema, fitting, known, is_masked=is_masked)
    admission.schema = schema


def _needs_masks(sites: Mapping[str, Applicant]) -> bool:
    """Return whether the `sites` that give a masked job its column statistics are to mask them.

    Too few for a group send them unmasked if all disclose them. Otherwise raise `InputError`.
    """
    if len(sites) >= SMALLEST_GROUP:
        return True
    if sites and all("statistics" in site.sharing.disclosed for site in sites.values()):
        return False
    raise InputError(
        f"standardize is set, but fewer than {SMALLEST_GROUP} sites give column statistics, "
        "so no masked sum can hide them. The others withhold them, as sites with epsilon do. "
        "Declare the scaling in the job's schema, or give --disclose statistics to the sites "
        "whose own may be seen."
    )


def _descriptions(workers: Mapping[str, Applicant]) -> dict[str, Description]:
    """Return one data description for each site of the `workers`, including those behind relays.

    The keys sort as the sites' names do. If there are more sites than a flat job can have, the
    relays' counts are scaled down in proportion, which bounds the work of agreeing on a schema.
    """
    votes = [
        (name, vote)
        for name, each in workers.items()
        for vote in each.description_votes or [Vote(name, 1, each.description)]
    ]
    scale = math.ceil(sum(vote.sites for _, vote in votes) / MAX_WORKERS)
    return {
        f"{vote.first_site} {name} {copy}": vote.choice
        for name, vote in votes
        for copy in range(math.ceil(vote.sites / scale))
    }


def _describe(sites: Mapping[str, Applicant], query: DescriptionQuery) -> dict[str, Query]:
    """Return {site name: `query`} for the sites that must be asked to describe their data.

    A site is asked if it has the categories or class names that the query requests. A relay is
    always asked, since it describes its sites' data only when queried.
    """
    return {
        name: query
        for name, site in sites.items()
        if site.is_relay
        or (query.categories and site.description.categories)
        or (query.classes and site.description.text_labels)
    }


def _scaled(
    schema: Schema, sites: Mapping[str, Applicant], known: Averages, *, is_masked: bool
) -> Polls:
    """Return `schema` with each numeric column's mean and standard deviation over all `sites`.

    This is a generator, which yields the queries to send to the sites and is sent their answers.
    `known` caches each column's mean and variance: only the missing ones are requested, and they
    are then added to the cache.
    """
    names: Iterable[str | int] = schema.columns or range(len(schema.mean))
    numeric = {index: name for index, name in enumerate(names) if name not in schema.categories}
    keys = {name: key_of(name) if isinstance(name, str) else name for name in numeric.values()}
    for is_variance in (False, True):
        wanted = [name for name, key in keys.items() if (key, is_variance) not in known]
        for start in range(0, len(wanted), COLUMNS_PER_QUERY):
            columns = tuple(wanted[start : start + COLUMNS_PER_QUERY])
            centres = tuple(known[keys[name], False] for name in columns if is_variance)
            found = yield from _averages(ColumnQuery(columns, centres), schema, sites, is_masked)
            known |= zip(((keys[name], is_variance) for name in columns), found, strict=True)
    means, variances = (
        {index: known[keys[name], is_variance] for index, name in numeric.items()}
        for is_variance in (False, True)
    )
    return with_scaling(schema, means, variances)


def _averages(
    query: ColumnQuery, schema: Schema, sites: Mapping[str, Applicant], is_masked: bool
) -> Polls:
    """Query the `sites` for per-column sums, and return each column's overall mean or variance.

    This generator yields the queries. It returns variances if `query` includes the columns' means.
    With `is_masked`, the sums are collected by secure aggregation.
    """
    asked: dict[str, Query] = dict.fromkeys(sites, MaskedQuery(query) if is_masked else query)
    for_relays = msgspec.structs.replace(query, schema=schema)
    asked |= {name: for_relays for name, site in sites.items() if site.is_relay}
    answers = yield asked
    if is_masked:
        for group in split_into_groups(list(sites)):
            members = tuple(answers[name] for name in group)
            asked = asked | dict.fromkeys(group, MaskedQuery(query, members))
        answers = yield asked
    total = add_sums(answers.values())
    if is_masked and not query.is_possible(total):
        raise JobError("The sites' masked statistics do not add up. Start the job again.")
    found = query.averages(total)
    if held := [str(name) for name, x in zip(query.columns, found, strict=True) if math.isnan(x)]:
        raise InputError(
            f"standardize is set, but no site has sent its columns' statistics for {listed(held)}. "
            "Sites hold back those that rest on fewer rows than their min_count, or may withhold "
            "them all. Declare the scaling in the job's schema, `ignore` the columns, or leave "
            "standardize out."
        )
    return found


def _check_all_declared(schema: Schema, declared: Schema, *, has_classes: bool) -> None:
    """Raise `InputError` unless the user has declared the job's classes, categories and scaling.

    Site-level privacy (`site_epsilon`) requires this: values taken from the sites get no noise.
    """
    for part, name in {"classes": "classes", "categories": "categories", "mean": "scaling"}.items():
        is_needed = getattr(schema, part) or (part == "classes" and has_classes)
        given = getattr(declared, part)
        if is_needed and not (given and given == getattr(schema, part)):
            raise InputError(
                f"With site_epsilon, the job's {name} cannot be taken from the sites, since no "
                "noise would hide them. Declare them in --schema."
            )
