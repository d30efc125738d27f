"""Check a submitted job against what its sites offer, and turn it into an aggregator."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec

from sedna_like.catalog.references import StoredModel, open_round_or_model
from sedna_like.data import Schema
from sedna_like.data.names import key_of, listed, split_names
from sedna_like.errors import InputError, printable
from sedna_like.federated.aggregator import Aggregator
from sedna_like.hub.job import Job, ModelFile
from sedna_like.hub.store import SiteOffer
from sedna_like.hub.view import DataSet
from sedna_like.settings.peers import HubSettings
from sedna_like.settings.policy import SMALLEST_GROUP
from sedna_like.settings.reading import ReadingSettings
from sedna_like.strategies.registry import create_strategy


def aggregator_of(job: Job, hub: HubSettings, model: bytes) -> Aggregator:
    """Return the aggregator of a job, whose submitted initial model is `model`. This blocks.

    Each setting that could name a file or code is given as an object, or as a built-in name.
    """
    keywords = job.aggregator_keywords()
    if job.strategy_param:
        name = keywords.get("strategy", "fedavg")
        keywords["strategy"] = create_strategy(name, job.strategy_param)
    if keywords.get("site_epsilon"):
        if hub.privacy_keys is None:
            raise InputError(
                "site_epsilon needs a secret at the hub. Start the hub with --privacy-keys, a "
                "folder outside its store."
            )
        # Each job has its own, since two jobs with the same noise could be subtracted.
        keywords["privacy_key"] = Path(hub.privacy_keys, f"{job.name}.key")
    if isinstance(start := job.initial_model, ModelFile):
        schema = _schema_from(start.schema)
        keywords["initial_model"] = StoredModel("safetensors", model, schema, title="initial_model")
    elif start:
        earlier, _, round = start.partition("@")
        keywords["initial_model"] = open_round_or_model(
            job=earlier,
            store=hub.store,
            round=int(round) if round.isdecimal() else round,
            model=None,
            models="",
        )
    return Aggregator(
        **keywords,
        store=hub.store,
        analysis=job.analysis,
        schema=None if job.schema is None else _schema_from(job.schema),
        hyperparameters=job.param,
    )


def check_fits(job: Job, offers: Mapping[str, SiteOffer]) -> None:
    """Raise `InputError` if a site is sure to refuse the job. `offers` may lack some sites."""
    settings, peers = job.aggregator_settings(), job.policy.get("min_peers", 0)
    if job.policy.get("require_secure_aggregation") or peers >= SMALLEST_GROUP:
        if not settings.secure_aggregation:
            raise InputError("The job has its sites require masks. Set secure_aggregation too.")
        if peers >= len(job.sites):
            raise InputError(f"min_peers is {peers}, but each site has fewer others. Lower it.")
    _check_spelling(job, offers)
    evaluating = 0
    for site in filter(offers.__contains__, job.sites):
        offered = {each.name: each for each in offers[site].data}
        if (data := offered.get(job.data)) is None:
            raise InputError(
                f"Site '{site}' does not offer the data set '{job.data}'. It offers: "
                f"{listed(offered) or 'nothing'}."
            )
        _check_columns(job, site, data)
        evaluating += data.only_evaluates
        if data.has_budget and not settings._only_validates and "epsilon" not in job.policy:
            remedy = (
                "An analysis cannot keep one." if job.analysis else "Give epsilon, the job's share."
            )
            raise InputError(f"At site '{site}', '{job.data}' has a privacy budget. {remedy}")
    if not settings._only_validates and evaluating == len(job.sites):
        raise InputError(
            f"No site of the job has training data in '{job.data}'. Add one that has, or give "
            "rounds = 0 and an initial_model to evaluate."
        )


def _check_spelling(job: Job, known: Collection[str]) -> None:
    """Refuse a site that has never connected, if the job leaves out one with a similar name."""
    left_out = {name.lower(): name for name in known if name not in job.sites}
    for site in (site for site in job.sites if site not in known):
        if near := get_close_matches(site.lower(), left_out, 1, 0.7):
            raise InputError(
                f"No site '{site}' has ever connected. Did you mean '{left_out[near[0]]}'? If it "
                "is a new site, start `sedna-like site run` there, and then submit the job."
            )


def _check_columns(job: Job, site: str, data: DataSet) -> None:
    if not data.columns:
        return
    keys, reading = set(map(key_of, data.columns)), ReadingSettings(**job.reading)
    given = (*filter(None, [reading.label]), *reading.features, *reading.categories, *reading.text)
    wanted = [name for names in given for name in split_names(names, keys)]
    for name in (*wanted, *_schema_from(job.schema or {}).columns):
        if key_of(name) not in keys:
            near = get_close_matches(name, data.columns, 1, 0.8)
            raise InputError(
                f"Site '{site}' does not offer the column {listed([name])} in '{data.name}'. "
                + (
                    f"Did you mean {listed(near)}?"
                    if near
                    else f"It offers: {listed(data.columns)}."
                )
            )


def _schema_from(content: Mapping[str, Any]) -> Schema:
    try:
        return msgspec.convert(content, Schema)
    except msgspec.ValidationError as error:
        raise InputError(f"The job's schema is malformed: {printable(str(error))}.") from error
