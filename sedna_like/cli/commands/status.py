"""The command `status`, which shows a running job's progress or a server's devices."""

from sedna_like.cli.output import print_json, print_table
from sedna_like.errors import printable
from sedna_like.settings.address import DEFAULT_ADDRESS


def status(
    *,
    aggregator: str = DEFAULT_ADDRESS,
    server: str | None = None,
    tls_dir: str | None = None,
    insecure: bool = False,
    json: bool = False,
) -> None:
    """Print a running job's current round, the workers it is waiting for, and what each is doing.

    Args:
        aggregator: HOST:PORT of the aggregator.
        server: HOST:PORT of a `sedna-like serve`, to list that server's edge devices instead of a
            job. For each device it shows the model version in use, when the device was last seen,
            and why it refused a newer version, if it did.
        tls_dir: A folder with the TLS certificate and key of the job's aggregator or of a worker.
        insecure: Allow unencrypted connections to other machines.
        json: Print JSON.
    """
    if server is not None:
        _print_devices(server, tls_dir, insecure, json)
        return
    from sedna_like.federated.status import read_status

    now = read_status(aggregator, tls_dir=tls_dir, insecure=insecure)
    if json:
        print_json(now)
        return
    print(printable(f"Job '{now.job}' is {now.phase}, in round {now.round} of {now.rounds}."))
    print(printable(now.summary, 5000))
    if names := sorted({*now.connected, *now.waiting_for}):
        print_table(
            ("Worker", "Connected", "Awaited", "Doing"),
            (
                (
                    printable(name),
                    "yes" if name in now.connected else "no",
                    printable(now.waiting_for.get(name, "")),
                    printable(now.activities.get(name, "")),
                )
                for name in names
            ),
        )


def _print_devices(server: str, tls_dir: str | None, insecure: bool, json: bool) -> None:
    from sedna_like.inference.client import read_devices

    devices = read_devices(server, tls_dir, insecure)
    if json:
        print_json(devices)
    elif not devices:
        print("No device has been seen since the server started.")
    else:
        rows = [
            (
                d.name,
                f"{d.model}@{d.version}" if d.version else "",
                f"{d.seconds_ago:.0f} s ago",
                d.refusal,
            )
            for d in devices
        ]
        print_table(
            ("Device", "Runs", "Last seen", "Refusal"), (list(map(printable, row)) for row in rows)
        )
