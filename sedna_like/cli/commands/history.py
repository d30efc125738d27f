"""What a job has stored."""

from collections.abc import Mapping

from sedna_like.cli.output import print_json, print_table
from sedna_like.errors import printable
from sedna_like.settings.peers import DEFAULT_STORE


def history(*, job: str, store: str = DEFAULT_STORE, json: bool = False) -> None:
    """Print a job's rounds, their metrics, and who contributed what.

    Args:
        job: The job's name.
        store: A folder, file:// or s3://bucket/prefix.
        json: Print JSON, with the whole audit trail.
    """
    from sedna_like.storage.history import read_history

    rounds = read_history(store, job)
    if json:
        print_json(rounds)
        return
    print_table(
        ("Round", "Closed (UTC)", "Training", "Evaluation", "Samples", "Left out"),
        (
            (
                str(entry.round),
                f"{entry.closed_at:%Y-%m-%d %H:%M:%S}",
                _listed(entry.train_metrics, "{} {:.4g}"),
                _listed(entry.eval_metrics, "{} {:.4g}"),
                _listed(entry.workers, "{} {}" if entry.round else "starting model from {}"),
                _listed(entry.rejected | entry.absent, "{} ({})"),
            )
            for entry in rounds
        ),
    )


def _listed(values: Mapping[str, object], form: str) -> str:
    return ", ".join(printable(form.format(*item)) for item in values.items())
