"""The package installs, and then runs away from the checkout."""

import ast
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.slow

PROOF = """
import sedna_like, pathlib
from sedna_like import Aggregator, EdgeWorker
from sedna_like.demo.smartwatch import windows
home = pathlib.Path(sedna_like.__file__).parent
print(home, (home / "py.typed").exists(), len(windows(range(1, 11))))
"""


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(origin, tmp_path, start):
    source, target = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT / "sedna_like", source / "sedna_like", ignore=shutil.ignore_patterns("__py*")
    )
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        start(sys.executable, "-m", "build", "--no-isolation", source).wait()
        (package,) = (source / "dist").glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            subprocess.run([*git, *arguments], cwd=source, check=True)
        package = f"git+{source.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    start(sys.executable, "-m", "pip", "install", *offline, "--target", target, package).wait()
    installed = {"PYTHONPATH": str(target)}
    output = start(sys.executable, "-c", PROOF, env=installed).wait()
    assert output == f"{target / 'sedna_like'} True 2229\n"
    for file in (source / "sedna_like/hub/console").glob("*/*"):
        assert (target / file.relative_to(source)).is_file(), file
    assert "aggregator" in start(target / "bin/sedna-like", "--help", env=installed).wait()


def test_every_module_and_class_has_a_docstring():
    sources = [path for path in (ROOT / "sedna_like").rglob("*.py") if "_pb2" not in path.name]
    nodes = ((path, node) for path in sources for node in ast.walk(ast.parse(path.read_text())))
    kinds = ast.Module | ast.ClassDef
    bare = [(p.name, n) for p, n in nodes if isinstance(n, kinds) and not ast.get_docstring(n)]
    assert [(file, getattr(node, "name", "")) for file, node in bare] == []
