"""Folders for `tls_dir`, good and bad."""

from datetime import datetime, timedelta
from unittest import mock

from sedna_like.transport import certificates


def write_folder(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def clock_moved(module=certificates, **offset):
    """Move the clock of `module` by this `timedelta`."""

    class Moved(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + timedelta(**offset)

    return mock.patch.object(module, "datetime", Moved)


class Folders:
    """Issues folders under `root`, from a new authority for `job`."""

    def __init__(self, root, job="job"):
        self.root = root
        self.authority = certificates.Authority.create(job)

    def aggregator(self, *hosts):
        return write_folder(self.root / "aggregator", self.authority.issue_aggregator(hosts))

    def worker(self, name):
        return write_folder(self.root / name, self.authority.issue_worker(name))
