import subprocess
import sys

from tests.support.processes import ROOT


def test_the_committed_stubs_match_the_proto_files(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/generate_stubs.py", tmp_path], check=True)

    def stubs(root):
        files = (root / "sedna_like/transport/v1").glob("*_pb2*")
        return {file.name: file.read_text() for file in files}

    assert stubs(tmp_path)
    assert stubs(ROOT) == stubs(tmp_path), "The stubs are stale. Run `make proto`."
