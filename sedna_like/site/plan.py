"""How a site would run a job: its worker's settings, and the terms that bind the hub."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from sedna_like.analyses.base import ANALYSES, Analysis, create_analysis
from sedna_like.data import Schema
from sedna_like.data.schema.encoding import with_classes
from sedna_like.errors import InputError, SetupError
from sedna_like.federated.edge.terms import Terms
from sedna_like.federated.messages import from_json
from sedna_like.hub.job import Job
from sedna_like.settings.peers import AggregatorSettings, WorkerSettings
from sedna_like.settings.policy import (
    DEFAULT_MIN_COUNT,
    SMALLEST_GROUP,
    PolicySettings,
    demands_masking,
)
from sedna_like.site.config import DataSet, SiteConfig
from sedna_like.site.folder import Decision, SiteFolder
from sedna_like.strategies.registry import create_strategy

DELTA_WITHOUT_BUDGET = 1e-7
"""The delta of a job that asks for epsilon, on a data set that has no budget to give one."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A job as one site runs it. Making one reads no data, and runs nothing of the job."""

    job: Job
    data: DataSet
    worker: WorkerSettings
    terms: Terms
    share: float
    """The epsilon that the job takes of the data set's budget, or 0 if it takes none."""
    analysis: Analysis | None


def plan_for(job: Job, config: SiteConfig, folder: SiteFolder) -> Plan:
    """Return how this site would run `job`, or raise `InputError` if it cannot."""
    if config.name not in job.sites:
        raise SetupError(f"The job does not name the site {config.name}.")
    if (data := config.data.get(job.data)) is None:
        raise SetupError(
            f"This site has no data set {job.data}. It offers {', '.join(config.data)}."
        )
    settings = job.aggregator_settings()
    if job.analysis is not None:
        _check_analysis(job, data, is_masked=settings.secure_aggregation)
    if data.ledger and settings.rounds and "epsilon" not in job.policy:
        raise SetupError(
            f"The data set {data.name} has a privacy budget. Name the job's share as `epsilon`."
        )
    own = folder.job_folder(job.name)
    policy = _tightened(data.policy, job, settings)
    if "epsilon" in job.policy and data.train_data and not data.ledger:
        budget = {"delta": DELTA_WITHOUT_BUDGET, "ledger": own / "ledger"}
        policy |= {"epsilon": job.policy["epsilon"], **budget}
    if policy["epsilon"] and policy["gradient_clip"] == 1:
        policy["gradient_clip"] = job.policy.get("gradient_clip", 1.0)
    policy["audit_log"] = own / "audit.jsonl"
    worker = WorkerSettings(
        **policy,
        job=job.name,
        name=config.name,
        aggregator=config.hub,
        tls_dir=config.tls_dir,
        insecure=config.insecure,
        state_dir=own / "state",
        output=None if job.analysis else f"{own / 'output'}/",
        start_afresh=data.start_afresh,  # type: ignore[arg-type]
    )
    _check_masking(worker, job, settings)
    try:
        analysis = None if job.analysis is None else create_analysis(job.analysis, job.param)
        strategy = create_strategy(settings.strategy, job.strategy_param)
        declared = from_json(msgspec.json.encode(job.schema or {}), Schema)
        declared = with_classes(declared, settings.classes)
    except InputError as error:
        raise SetupError(str(error)) from error  # It is about the job alone, so it may leave.
    share = float(job.policy.get("epsilon", 0)) if data.ledger else 0.0
    terms = Terms(
        settings=settings,
        site=config.name,
        sites=job.sites,
        # In an analysis that gives a model, some sites may only evaluate.
        sums_all_sites=not analysis.is_model if analysis else settings.quorum == len(job.sites),
        hyperparameters={} if job.analysis else job.param | strategy.hyperparameters(),
        epsilon=share if data.ledger else math.inf,
        clip_norm=float(job.strategy_param.get("clip_norm", 0)),
        schema=declared,
        answered_file=own / "answered.json",
    )
    return Plan(job=job, data=data, worker=worker, terms=terms, share=share, analysis=analysis)


def check_ledger_is_kept(data: DataSet, decisions: Mapping[str, Decision]) -> None:
    """Raise `InputError` if a data set's ledger is gone, since a new one would renew its budget."""
    used = [name for name, each in decisions.items() if each.has_spent and each.data == data.name]
    if used and data.ledger and not data.ledger.exists() and "ledger" not in data.start_afresh:
        raise InputError(
            f"There is no ledger {data.ledger}, although job '{used[0]}' has used that of the data "
            f"set {data.name}. Restore it. If it is lost for good, give the data set "
            'start_afresh = ["ledger"], which forgets what was spent.'
        )


def _tightened(own: PolicySettings, job: Job, settings: AggregatorSettings) -> dict[str, Any]:
    """Return a data set's policy as keywords, with the job's value wherever that is stricter."""
    asked, min_count = job.policy, own.min_count
    if (asked.get("min_count") or 0) > 1:
        min_count = max(asked["min_count"], own.min_count or DEFAULT_MIN_COUNT)
    withheld = tuple(dict.fromkeys((*own.withhold, *asked.get("withhold", ()))))
    return vars(own) | {
        "min_count": min_count,
        "withhold": withheld,
        "disclose": tuple(kind for kind in own.disclose if kind not in withheld),
        "lock_params": True,
        "min_peers": max(own.min_peers, asked.get("min_peers", 0)),
        "require_secure_aggregation": own.require_secure_aggregation
        or asked.get("require_secure_aggregation", False)
        or settings.secure_aggregation,
    }


def _check_analysis(job: Job, data: DataSet, *, is_masked: bool) -> None:
    if job.analysis not in ANALYSES:
        raise SetupError(f"This site has no analysis {job.analysis}. It has {', '.join(ANALYSES)}.")
    if data.policy.epsilon or "epsilon" in job.policy:
        raise SetupError(
            f"An analysis is exact, so it cannot keep to an epsilon, which the job or the data set "
            f"{data.name} has. Use a data set without a privacy budget, or train an estimator."
        )
    if data.train_data and not is_masked and "statistics" not in data.policy.disclose:
        raise SetupError(
            f"The sums of the data set {data.name} leave only under masks, which need "
            f"{SMALLEST_GROUP} sites. Give the job more sites."
        )


def _check_masking(worker: WorkerSettings, job: Job, settings: AggregatorSettings) -> None:
    if not demands_masking(worker):
        return
    if not settings.secure_aggregation:
        raise SetupError("This site requires masks. Give the job secure_aggregation = true.")
    if worker.min_peers >= len(job.sites):
        raise SetupError(
            f"This site's updates must be summed with those of {worker.min_peers} other sites, and "
            f"the job has {len(job.sites) - 1}. Give it more sites."
        )
