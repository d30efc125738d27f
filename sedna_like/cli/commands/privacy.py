"""The command `privacy`, which plans a differential privacy budget or shows what is spent."""

from pathlib import Path
from typing import Any

from cyclopts import App

from sedna_like.cli.output import print_json, print_table
from sedna_like.errors import InputError, printable
from sedna_like.settings.checks import check_above_zero, check_count, check_delta
from sedna_like.settings.peers import DEFAULT_STORE, MAX_ROUNDS

privacy = App(name="privacy", help="Plan a budget of differential privacy, or see what is spent.")


@privacy.command
def plan(
    *,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    delta: float = 1e-5,
    rounds: int = 10,
    rows: int | None = None,
    batch_size: int = 32,
    epochs: int = 1,
    json: bool = False,
) -> None:
    """Print the noise multiplier needed for a differential privacy budget (epsilon), or vice versa.

    Args:
        epsilon: The privacy budget, as set by a worker's epsilon or an aggregator's site_epsilon.
        noise_multiplier: The noise's standard deviation divided by the clipping norm. Give it
            instead of --epsilon, to learn the epsilon that it spends.
        delta: The budget's delta.
        rounds: The number of rounds in the job.
        rows: The number of training rows at the site, to plan privacy for each record. Without it,
            the plan is for site-level privacy, which protects a whole site.
        batch_size: The average number of rows in a training step.
        epochs: The passes over the rows in each round.
        json: Print JSON.
    """
    from sedna_like.backend.estimator import Hyperparameters
    from sedna_like.privacy.accounting import epsilon_of, noise_for, rounded_up
    from sedna_like.privacy.dpsgd import sampling_for

    noise = noise_multiplier
    if (epsilon is None) == (noise is None):
        raise InputError("Give either --epsilon or --noise-multiplier. The plan gives the other.")
    check_above_zero(*((noise, "noise_multiplier") if epsilon is None else (epsilon, "epsilon")))
    check_delta(delta, "delta")
    check_count(rounds, "rounds", 1, MAX_ROUNDS)
    Hyperparameters(epochs=epochs, batch_size=batch_size)  # Checks their ranges.
    rate, steps = 1.0, 1
    if rows is not None:
        check_count(rows, "rows", 1, 10**12)
        rate, steps = sampling_for(rows, batch_size, epochs)
    noise = noise or noise_for(epsilon, rate, steps * rounds, delta)
    total = epsilon_of(noise, rate, steps * rounds, delta)
    if json:
        sampling = {"sampling_rate": rate, "steps": steps * rounds}
        print_json({"epsilon": total, "delta": delta, "noise_multiplier": noise, **sampling})
        return
    if rows is None:
        print(f"Site-level privacy for {rounds:,} rounds. For record-level privacy, give --rows.")
    else:
        print(
            f"Record-level privacy for {rounds:,} rounds of {steps:,} steps, each taking "
            f"{100 * rate:.3g}% of {rows:,} rows."
        )
    print(f"Noise multiplier {noise:g} spends epsilon {rounded_up(total)} at delta {delta:g}.")


@privacy.command
def spent(
    *,
    ledger: Path | None = None,
    job: str | None = None,
    store: str = DEFAULT_STORE,
    json: bool = False,
) -> None:
    """Print the privacy budget (epsilon and delta) that a site or a job has spent so far.

    Args:
        ledger: The ledger file in which a worker records its privacy spending. The worker may keep
            running.
        job: The name of a job whose checkpoints to read, if no ledger is given.
        store: Where the job's checkpoints are kept: a folder, file:// or s3://bucket/prefix.
        json: Print JSON.
    """
    from sedna_like.privacy.accounting import rounded_up

    if ledger is None and job is None:
        raise InputError("Give a site's --ledger, or a --job.")
    rows = _of_ledger(ledger) if ledger else _of_job(store, str(job))
    if json and ledger:
        *jobs, total = rows
        print_json({"jobs": jobs, "epsilon": total["epsilon"], "delta": total["delta"]})
    elif json:
        print_json(rows)
    elif not rows:
        print(f"Job '{job}' has no differential privacy that holds for all of a site's rounds.")
    else:
        shown = {"epsilon": rounded_up, "delta": "{:g}".format}
        print_table(
            [name.replace("_", " ").capitalize() for name in rows[0]],
            (
                ["" if v is None else printable(shown.get(k, str)(v)) for k, v in row.items()]
                for row in rows
            ),
        )


def _of_ledger(path: Path) -> list[dict[str, Any]]:
    from sedna_like.privacy.ledger import read_ledger

    record = read_ledger(path)
    rows: list[dict[str, Any]] = [
        {
            "job": account.job,
            "rounds": len(account.charges),
            "planned_rounds": account.plan.rounds,
            "noise_multiplier": account.plan.noise_multiplier,
            "epsilon": account.epsilon,
            "delta": account.plan.delta,
        }
        for account in record.accounts
    ]
    total = {"job": "(total)", "epsilon": record.epsilon, "delta": record.delta}
    return [*rows, dict.fromkeys(rows[0] if rows else ()) | total]


def _of_job(store: str, job: str) -> list[dict[str, Any]]:
    from sedna_like.privacy.site_level import SiteCharges
    from sedna_like.storage.checkpoints import EACH_SITE, privacy_spent, read_history
    from sedna_like.storage.round_store import RoundStore
    from sedna_like.storage.store import open_store

    by_subject = privacy_spent(read_history(store, job))
    if EACH_SITE in by_subject:
        # A kill can leave a charge that no manifest shows.
        charges = SiteCharges(by_subject[EACH_SITE].delta)
        for charge in RoundStore(open_store(store), job).charges():
            charges.count(charge)
        by_subject[EACH_SITE] = charges.spent
    return [{"protects": subject, **vars(each)} for subject, each in by_subject.items()]
