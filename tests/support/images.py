"""Python environments that hold only what a requirements file, or one of the images, installs."""

import re
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.processes import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
WORKER_EXTRAS = re.search(r"^ARG EXTRAS=(.*)", DOCKERFILE, re.MULTILINE)[1].split(",")


def listed_in(name):
    """Return the requirements in a file of deploy/, with those of the files that it includes."""
    text = (ROOT / "deploy" / name).read_text()
    included = [listed_in(other) for other in re.findall(r"^-r (.*)", text, re.MULTILINE)]
    return set(re.findall(r"^\w.*", text, re.MULTILINE)).union(*included)


def of_extras(extras):
    """Return the requirements that these extras add to the package."""
    found = set()
    for text in (text for extra in extras for text in PROJECT["optional-dependencies"][extra]):
        needed = Requirement(text)
        found |= of_extras(needed.extras) if needed.name == PROJECT["name"] else {text}
    return found


def installed_by(image):
    """Return the requirements of a target of the Dockerfile."""
    stages = dict(re.findall(r" AS (\w+)\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.DOTALL | re.MULTILINE))
    steps = stages["slim"] + stages[image]
    found = set().union(*map(listed_in, re.findall(r"-r /opt/(\S+)", steps)))
    if "[${EXTRAS}]" in steps:
        found |= {*PROJECT["dependencies"], *of_extras(WORKER_EXTRAS)}
    return found


def needed_by(requirements):
    """Return the names of the distributions that pip would install for `requirements`."""
    seen, waiting = set(), [Requirement(text) for text in requirements]
    while waiting:
        needed = waiting.pop()
        name = canonicalize_name(needed.name)
        for extra in {"", *needed.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                more = map(Requirement, metadata.requires(name) or [])
                waiting += [r for r in more if not r.marker or r.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def environment(folder, requirements):
    """Make a virtual environment of links to these installed packages, and return its Python."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (site / "sedna_like").symlink_to(ROOT / "sedna_like")
    for name in needed_by(requirements):
        distribution = metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    return folder / "bin/python"
