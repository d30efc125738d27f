"""Compile proto/ to Python, in the checkout or under the given folder.

Only the messages: gRPC's generated services would refuse chunks that are serialised already.
"""

import sys
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "proto/sedna_like/v1"
PACKAGE = "sedna_like/transport/v1"


def generate_stubs(destination: Path) -> int:
    outputs = [f"--{kind}_out={destination}" for kind in ("python", "pyi")]
    files = sorted(f"{PACKAGE}/{source.name}" for source in SOURCES.glob("*.proto"))
    return int(protoc.main(["protoc", f"--proto_path={PACKAGE}={SOURCES}", *outputs, *files]))


if __name__ == "__main__":
    sys.exit(generate_stubs(Path(sys.argv[1]) if sys.argv[1:] else ROOT))
