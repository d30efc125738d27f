"""What a site's administrator does with a job: read it, approve it, or withdraw from it.

Nothing here imports or runs any of a job's code.
"""

import getpass
import json
import os
import shlex
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from sedna_like.errors import InputError, JobError, printable
from sedna_like.hub.job import Job
from sedna_like.privacy.accounting import rounded_up
from sedna_like.privacy.ledger import LedgerRecord, read_ledger
from sedna_like.settings.policy import PolicySettings, SitePolicy
from sedna_like.site.config import read_config
from sedna_like.site.data import keep_shown_columns, offered_columns, read_for
from sedna_like.site.folder import Decision, SiteFolder, State, files_of, is_locked
from sedna_like.site.plan import Plan, check_ledger_is_kept, plan_for

WITHDRAWAL_PATIENCE_SECONDS = 10.0
_CODE_WIDTH = 100


def show(folder: SiteFolder, name: str, write: Callable[[str], None]) -> None:
    """Write a job's settings and code, and all that would leave the site. Then note it as shown."""
    decision = _decision_on(folder, folder.decisions(), name)
    job = _copy_of(folder, name, decision)
    write("\n".join(_job_lines(job)))
    plan = plan_for(job, read_config(folder.path), folder)
    offered = offered_columns(plan.data)
    write("\n".join(_site_lines(plan, offered, folder)))
    with folder.deciding() as decisions:
        decision = _decision_on(folder, decisions, name)
        if decision.state != State.APPROVED:  # Reading a job again must not widen its approval.
            with files_of(folder.path):
                keep_shown_columns(folder.shown_file(name), plan.data, offered)
        folder.audit("shown", job=name, digest=job.digest, user=_user())
        decision.was_shown = decision.digest == job.digest
    write(f"\nThe job is {describe(folder, name, decision)}")


def approve(folder: SiteFolder, name: str) -> Plan:
    """Approve the copy of a job that was shown, and reserve its share of the privacy budget."""
    with folder.deciding() as decisions:
        decision = _decision_on(folder, decisions, name)
        job = _copy_of(folder, name, decision)
        if decision.at_hub == "stopped" or decision.state == State.FINISHED:
            raise InputError(f"Job '{name}' has ended, so there is nothing to approve.")
        if not decision.was_shown:
            raise InputError(
                f"Job '{name}' has not been shown in full, and only a copy that was shown can be "
                f"approved. Read it first: {_command(folder, 'show', name)}"
            )
        plan = plan_for(job, read_config(folder.path), folder)
        decision.ledger = ""
        if plan.data.ledger:
            check_ledger_is_kept(plan.data, decisions)
            if (lacking := _shortfall(plan, folder, decisions)) is not None:
                raise InputError(lacking)
            ledger = plan.data.ledger
            is_inside = ledger.is_relative_to(folder.path)
            decision.ledger = str(ledger.relative_to(folder.path) if is_inside else ledger)
        if decision.state != State.APPROVED:
            # A new decision lets the hub go back, as it must after its store was restored.
            with files_of(folder.path):
                plan.terms.answered_file.unlink(missing_ok=True)
            decision.starts, decision.round = 0, -1
        decision.share = plan.share
        folder.decide(name, decision, State.APPROVED, user=_user(), epsilon=plan.share or "")
    return plan


def withdraw(folder: SiteFolder, name: str) -> None:
    """End this site's part in a job, and return once its worker is gone."""
    with folder.deciding() as decisions:
        decision = _decision_on(folder, decisions, name)
        if decision.state == State.FINISHED:
            raise InputError(f"Job '{name}' has finished, so there is nothing to withdraw from.")
        folder.decide(name, decision, State.WITHDRAWN, user=_user())
    deadline = time.monotonic() + WITHDRAWAL_PATIENCE_SECONDS
    while is_locked(folder.worker_lock(name)):
        if time.monotonic() > deadline:
            raise JobError(
                f"The withdrawal is recorded, but the worker of '{name}' has not ended. "
                "Kill the service, which ends its workers, and start it again."
            )
        time.sleep(0.02)


def state_of(folder: SiteFolder, name: str, decision: Decision) -> str:
    """Return a job's state in one word, in which the site's and the hub's are combined."""
    if decision.state == State.APPROVED and is_locked(folder.worker_lock(name)):
        return "running"
    is_undecided = decision.state in (State.PENDING, State.REFUSED)
    return "ended" if is_undecided and decision.is_over else decision.state.value


def next_step(folder: SiteFolder, name: str, decision: Decision) -> str:
    """Return what a job waits for, or why it has ended, and the command that helps if one does."""
    state, own = state_of(folder, name, decision), folder.job_folder(name)
    approving = _command(folder, "approve" if decision.was_shown else "show", name)
    if state == State.FINISHED:
        has_model = (own / "output").exists()
        return f"The model is in {own / 'output'}." if has_model else "The result is at the hub."
    if decision.is_over:
        return f"The job has {decision.at_hub} at the hub."
    if state == "running":
        return f"Its log is {own / 'worker.log'}."
    if state == State.PENDING:
        return f"{printable(decision.reason)} To take part: {approving}".strip()
    if state == State.REFUSED:
        return printable(decision.reason, 2000)
    if state != State.APPROVED:
        return f"{printable(decision.reason, 2000)} To take part again: {approving}".strip()
    if not is_locked(folder.service_lock):
        return f"The service is not running. Start it: {_command(folder, 'run')}"
    return {
        "waiting": "It starts once enough sites have approved it.",
        "failed": "It has failed at the hub, and goes on if it is submitted again.",
    }.get(decision.at_hub, "It starts when the hub is reached, and earlier jobs leave room for it.")


def describe(folder: SiteFolder, name: str, decision: Decision) -> str:
    return f"{state_of(folder, name, decision)}. {next_step(folder, name, decision)}"


def _decision_on(folder: SiteFolder, decisions: Mapping[str, Decision], name: str) -> Decision:
    if name not in decisions:
        raise InputError(
            f"This site has no job '{printable(name, 80)}'. A job arrives while the service runs, "
            f"and this lists them: {_command(folder, 'jobs')}"
        )
    return decisions[name]


def _copy_of(folder: SiteFolder, name: str, decision: Decision) -> Job:
    if not decision.data:
        raise InputError(f"The site has no copy of job '{name}'. {printable(decision.reason)}")
    return folder.job(name, decision.digest)


def _command(folder: SiteFolder, *words: str) -> str:
    return shlex.join(["sedna-like", "site", *words, "--folder", str(folder.path)])


def _user() -> str:
    """Return who has run this command, for the audit log: under sudo, the user behind it."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.geteuid())


def _budget(plan: Plan, folder: SiteFolder, decisions: Mapping[str, Decision]) -> tuple[float, ...]:
    """Return the epsilon that a data set has spent, has reserved for other jobs, and has free.

    What `plan`'s own job has spent counts as free, since it is a part of its share.
    """
    path = Path(str(plan.data.ledger))
    record = read_ledger(path) if path.exists() else LedgerRecord(secret=b"")
    reserved = sum(
        max(0.0, other.share - record.spent_by(name).epsilon)
        for name, other in decisions.items()
        if name != plan.job.name and other.state == State.APPROVED
        if other.share and folder.path / other.ledger == path
    )
    spent = record.epsilon - record.spent_by(plan.job.name).epsilon
    return spent, reserved, max(0.0, (plan.data.policy.epsilon or 0) - spent - reserved)


def _shortfall(plan: Plan, folder: SiteFolder, decisions: Mapping[str, Decision]) -> str | None:
    """Return why a data set's budget does not cover a job's share, or None if it does."""
    spent, reserved, free = _budget(plan, folder, decisions)
    if plan.share <= free * (1 + 1e-9):
        return None
    return (
        f"The job asks for epsilon {plan.share:g}, but of the {plan.data.policy.epsilon:g} that "
        f"the data set {plan.data.name} has, other jobs have spent {rounded_up(spent)} and "
        f"reserved {rounded_up(reserved)}. Withdraw from one of them, or ask for a smaller share."
    )


def _job_lines(job: Job) -> Iterator[str]:
    """Yield all of a job, as the hub has sent it, in ASCII and without any control character."""
    yield f"Job {job.name}, with the digest {job.digest}"
    parts = msgspec.to_builtins(job)
    del parts["format_version"], parts["name"]
    parts.pop("estimator", None)
    # These say how often and with whom the site's updates leave, so they are shown even if unset.
    always = () if job.analysis else ("rounds", "workers", "quorum", "secure_aggregation")
    effective = vars(job.aggregator_settings())
    settings = {key: effective[key] for key in always} | parts.pop("settings", {})
    if always and not settings["quorum"]:
        settings["quorum"] = "a majority"
    yield "\nIts settings:"
    yield from _setting_lines(settings | parts)
    if job.estimator:
        lines = job.estimator.source.removesuffix("\n").split("\n")
        yield f"\nIts code, the estimator {job.estimator.name!a}, in {len(lines):,} lines:"
        for number, line in enumerate(lines, 1):
            yield from _code_lines(number, line)
        yield "Once approved, this code runs with all the rights of the user who runs the service."
    else:
        yield "\nIt brings no code. Its analysis is a part of this site's own sedna_like."


def _setting_lines(settings: Mapping[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        yield from _folded(f"  {key} = {json.dumps(value)}", "      ")


def _folded(text: str, indent: str) -> list[str]:
    """Break a long line without dropping any character, so that no part is off the screen."""
    return textwrap.wrap(text, _CODE_WIDTH, subsequent_indent=indent, drop_whitespace=False)


def _code_lines(number: int, line: str) -> Iterator[str]:
    """Yield one line of code with its number, in a form that no terminal or font can disguise.

    Each character outside ASCII is escaped: it could be invisible, look like another, or turn the
    text around. A long line is continued behind '+', so that padding cannot push code out of view.
    """
    text = "".join(c if " " <= c <= "~" else ascii(c)[1:-1] for c in line.expandtabs(8))
    for start in range(0, len(text) or 1, _CODE_WIDTH):
        margin = "      +" if start else f"{number:5} |"
        yield f"{margin} {text[start : start + _CODE_WIDTH]}".rstrip()


def _site_lines(plan: Plan, offered: list[str], folder: SiteFolder) -> Iterator[str]:
    """Yield the policy under which a job would run here, and the worker's dry run for it."""
    # Late, because the service imports this module, and must stay small.
    from sedna_like.federated.edge.analysis import dry_run_table
    from sedna_like.federated.edge.outbound_table import dry_run_lines, outbound_table
    from sedna_like.federated.edge.site_data import SiteData

    policy = SitePolicy(plan.worker)
    training, validation = read_for(plan.job, plan.data, offered, plan.analysis)
    if plan.analysis:
        table = dry_run_table(plan.analysis, plan.worker, training, validation)
    else:
        data = SiteData(policy, training, validation)
        evaluates = validation is not None and policy.allows_evaluation
        table = outbound_table(policy, data, evaluates=evaluates)
    yield f"\nIts data at this site, from the data set {plan.data.name}:"
    for key, source in (("train_data", training), ("valid_data", validation)):
        if source is not None:
            yield f"  {key}: {len(source):,} rows of {printable(getattr(plan.data, key))}"
    yield "\nIts policy at this site, which is the stricter of the data set's and the job's:"
    defaults = vars(PolicySettings())
    chosen = {key: x for key in defaults if (x := getattr(plan.worker, key)) != defaults[key]}
    shown = {key: x for key, x in chosen.items() if key not in ("audit_log", "ledger")}
    yield from _setting_lines(shown | {"min_count": policy.floor})
    if plan.share:
        decisions = folder.decisions()
        free = _budget(plan, folder, decisions)[-1]
        yield _shortfall(plan, folder, decisions) or (
            f"Approval reserves epsilon {plan.share:g} for it, of the {free:.4g} that is free."
        )
    elif plan.worker.epsilon and not plan.data.policy.epsilon:
        yield (
            f"The data set has no budget, so epsilon {plan.worker.epsilon:g}, at delta "
            f"{plan.worker.delta:g}, covers this job alone and no other."
        )
    yield ""
    yield from dry_run_lines(table)
    if plan.analysis:
        yield from _other_analyses(plan.job, folder)


def _other_analyses(job: Job, folder: SiteFolder) -> Iterator[str]:
    """Yield a warning for each analysis of the same data set that was approved with other sites.

    A site that is in only one of two analyses cannot know that their difference is its own sums.
    """
    for name, decision in folder.decisions().items():
        has_run = (folder.job_folder(name) / "audit.jsonl").exists()
        if decision.data == job.data and (has_run or decision.state == State.APPROVED):
            other = folder.job(name, decision.digest)
            if other.analysis and (differing := sorted({*other.sites} ^ {*job.sites})):
                yield "\n" + textwrap.fill(
                    f"This site has also approved the analysis '{name}' of this data set, with "
                    "other sites. The difference between the two jobs' totals or results can give "
                    f"away the sums of {', '.join(differing)}. Ask there before you approve.",
                    _CODE_WIDTH,
                )
