"""The command `report`, which writes an HTML page about one or more jobs."""

from pathlib import Path

from sedna_like.settings.peers import DEFAULT_STORE


def report(
    *,
    job: tuple[str, ...],
    store: str = DEFAULT_STORE,
    output: Path = Path("report.html"),
) -> None:
    """Write one HTML page about a job, or several side by side.

    Args:
        job: A job's name, or STORE/JOB for one in another store. May be repeated.
        store: A folder, file:// or s3://bucket/prefix.
        output: Where to write the page.
    """
    from sedna_like.report.page import write_report

    write_report(store, job, output=output)
    print(f"Wrote {output}.")
