"""The command `demo`, which trains a model across four simulated clinics."""

import logging
import statistics
import sys
from typing import TYPE_CHECKING

from sedna_like.cli.output import print_json, print_table
from sedna_like.settings.peers import DEFAULT_STORE

if TYPE_CHECKING:
    from sedna_like.storage.checkpoints import Checkpoint


def demo(
    *, store: str = DEFAULT_STORE, secure_aggregation: bool = False, json: bool = False
) -> None:
    """Train a model across four simulated clinics, on real smartwatch recordings.

    Args:
        store: Where to keep the checkpoints of the demo's job, which is named "demo".
        secure_aggregation: Use secure aggregation, so that the aggregator cannot read any one
            clinic's update. The job is then named "demo-masked".
        json: Print the result as JSON.
    """
    logging.getLogger("sedna_like").setLevel(logging.WARNING)
    _say("Four clinics learn to recognise shoulder exercises, without sharing their recordings.")
    from sedna_like.demo import job

    name = job.name_of(is_masked=secure_aggregation)
    last = job.finished_job(store, name)
    if last:
        _say(f"{store} holds this job already, so here is its stored result.")
    else:
        last = _train_with_progress(store, is_masked=secure_aggregation)
    alone = {site: metrics["accuracy"] for site, metrics in last.baselines["alone"].items()}
    together = last.eval_metrics["accuracy"]
    if json:
        print_json({"federated": together, "alone": alone, "store": store, "job": name})
        return
    rows = {f"{site} alone": accuracy for site, accuracy in alone.items()}
    rows |= {"Average clinic alone": statistics.mean(alone.values()), "Federated": together}
    rows["All recordings in one place"] = next(iter(last.baselines["pooled"].values()))["accuracy"]
    print_table(
        ("Model", "Accuracy on two unseen people"),
        ((model, f"{accuracy:.1%}") for model, accuracy in rows.items()),
    )
    print(f"The model is in {store}/{name}: Checkpoints({store!r}, job={name!r}).load()")


def _train_with_progress(store: str, *, is_masked: bool) -> "Checkpoint":
    from sedna_like.demo import job
    from sedna_like.monitoring import progress_bar

    with progress_bar("Starting the workers", job.ROUNDS) as update:

        def show(checkpoint: "Checkpoint") -> None:
            accuracy = checkpoint.eval_metrics["accuracy"]
            text = f"Round {checkpoint.round} of {job.ROUNDS}: accuracy {accuracy:.1%}"
            update(completed=checkpoint.round, description=text)
            if not sys.stderr.isatty():
                _say(text)
            if checkpoint.round == job.ROUNDS:
                _say("Training each clinic alone, and on all recordings, for comparison.")

        return job.train(store, show, is_masked=is_masked)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
