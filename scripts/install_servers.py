"""Install the tests' servers and browser, or the servers named, in a folder, without privileges."""

import asyncio
import re
import shlex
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
BROWSERS = "chromium", "chromium-browser", "google-chrome"


async def install_servers(folder: Path, servers: list[str]) -> None:
    records = await solve(["conda-forge"], servers, virtual_packages=VirtualPackage.detect())
    await install(records, folder, show_progress=False)


def unpack_packages(program: str, wanted: str, into: Path, *, with_dependencies: bool) -> None:
    """Unpack the system's packages that match `wanted` into a folder, without installing them."""
    if not shutil.which("apt-get"):
        sys.exit(f"The tests need {program}. Install it, so that it is on PATH.")
    with tempfile.TemporaryDirectory() as folder:
        # Package lists of our own, because only root may update the system's.
        Path(folder, "partial").mkdir()
        apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={folder}", "-o", f"Dir::Cache={folder}"]
        # One source that is out of reach fails the update, but need not fail the download.
        subprocess.run([*apt, "update"], check=False)
        packages = [wanted]
        if with_dependencies:
            plan = [*apt, "install", "--simulate", "--no-install-recommends", wanted]
            steps = subprocess.run(plan, stdout=subprocess.PIPE, text=True).stdout
            packages = re.findall(r"^Inst (\S+)", steps, re.MULTILINE)
        if not packages or subprocess.run([*apt, "download", *packages], cwd=folder).returncode:
            sys.exit(f"apt cannot get {program} for the tests. Install it, so that it is on PATH.")
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, into], check=True)


def install_promtool(target: Path) -> None:
    """conda-forge's Prometheus has no promtool, so it comes from PATH or the system's packages."""
    with tempfile.TemporaryDirectory() as folder:
        if not (found := shutil.which("promtool")):
            unpack_packages("promtool", PROMTOOL_PACKAGES, Path(folder), with_dependencies=False)
        shutil.copy(found or Path(folder, "usr/bin/promtool"), target)


def install_chromium(target: Path) -> None:
    """Write a script that runs the browser on PATH, or else Debian's with its libraries."""
    if found := next(filter(None, map(shutil.which, BROWSERS)), None):
        command = shlex.join(["exec", found])
    else:
        root = target.parents[1] / "chromium"
        unpack_packages("chromium", "chromium", root, with_dependencies=True)
        if not (browser := root / "usr/lib/chromium/chromium").exists():  # Ubuntu has only a snap.
            sys.exit("The tests need Chromium or Chrome. Install one, so that it is on PATH.")
        folders = "".join(f"<dir>{top}/usr/share/fonts</dir>" for top in (root, ""))
        fonts = root / "fonts.conf"
        fonts.write_text(f"<fontconfig>{folders}<cachedir>{root}/cache</cachedir></fontconfig>")
        libraries = ":".join(sorted({str(each.parent) for each in root.rglob("lib*.so*")}))
        variables = f"LD_LIBRARY_PATH={libraries}", f"FONTCONFIG_FILE={fonts}"
        command = shlex.join(["exec", "env", *variables, str(browser)])
    target.write_text(f'#!/bin/sh\n{command} "$@"\n')
    target.chmod(0o755)


if __name__ == "__main__":
    tools = Path(sys.argv[1]).resolve()
    asyncio.run(install_servers(tools, sys.argv[2:] or SERVERS))
    for name, install_missing in (("promtool", install_promtool), ("chromium", install_chromium)):
        if not sys.argv[2:] and not (tools / "bin" / name).exists():
            install_missing(tools / "bin" / name)
