"""The command `report`, which writes an HTML page about one or more jobs."""

from pathlib import Path

from sedna_like.settings.peers import DEFAULT_STORE


def report(
    *,
    job: tuple[str, ...],
    store: str = DEFAULT_STORE,
    output: Path = Path("report.html"),
) -> None:
    """Write an HTML report on one training job, or on several jobs side by side.

    Args:
        job: The name of a job in --store. For a job in another store, give that store's location, a
            slash and the name. May be repeated.
        store: Where the jobs' checkpoints are kept: a folder, file:// or s3://bucket/prefix.
        output: Where to write the page.
    """
    from sedna_like.report.page import write_report

    write_report(store, job, output=output)
    print(f"Wrote {output}.")
