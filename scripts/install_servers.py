"""Install the servers that the tests run, or those named, into a folder. It needs no privileges."""

import asyncio
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rattler import VirtualPackage, install, solve

SERVERS = [
    "etcd",
    "kubernetes-client 1.34.*",
    "kubernetes-helm",
    "kubernetes-server 1.34.*",
    "minio-server",
    "prometheus",
    "seaweedfs",
]
# Older releases of Debian and Ubuntu have promtool in the first package, and newer in the second.
PROMTOOL_PACKAGES = "?narrow(?or(?exact-name(prometheus),?exact-name(promtool)),?version(.))"


async def install_servers(folder: Path, servers: list[str]) -> None:
    records = await solve(["conda-forge"], servers, virtual_packages=VirtualPackage.detect())
    await install(records, folder, show_progress=False)


def install_promtool(target: Path) -> None:
    """conda-forge's Prometheus has no promtool, so it comes from PATH or the system's packages."""
    if found := shutil.which("promtool"):
        shutil.copy(found, target)
        return
    if not shutil.which("apt-get"):
        sys.exit("The tests need promtool. Install Prometheus, so that it is on PATH.")
    with tempfile.TemporaryDirectory() as folder:
        # Package lists of our own, because only root may update the system's.
        Path(folder, "partial").mkdir()
        apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={folder}", "-o", f"Dir::Cache={folder}"]
        # One source that is out of reach fails the update, but need not fail the download.
        subprocess.run([*apt, "update"], check=False)
        subprocess.run([*apt, "download", PROMTOOL_PACKAGES], cwd=folder, check=True)
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, folder], check=True)
        shutil.copy(Path(folder, "usr/bin/promtool"), target)


if __name__ == "__main__":
    tools = Path(sys.argv[1]).resolve()
    asyncio.run(install_servers(tools, sys.argv[2:] or SERVERS))
    if not sys.argv[2:] and not (tools / "bin/promtool").exists():
        install_promtool(tools / "bin/promtool")
