"""Install the servers that the tests run, from conda-forge, into the given folder."""

import asyncio
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve

SERVERS = ["minio-server"]


async def install_servers(folder: Path) -> None:
    records = await solve(["conda-forge"], SERVERS, virtual_packages=VirtualPackage.detect())
    await install(records, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install_servers(Path(sys.argv[1]).resolve()))
