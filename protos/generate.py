"""Generate `obsray/wire/protos/` from the `.proto` files here. Usage: generate.py [OUTPUT_ROOT]

`make generated` runs it with the old grpcio-tools whose output works on every protobuf that obsray allows.
"""

import sys
from pathlib import Path

from grpc_tools import protoc

HERE = Path(__file__).parent


def generate(root: Path) -> None:
    for source in sorted(HERE.glob("*.proto")):
        outputs = [f"--{kind}_out={root}" for kind in ("python", "pyi", "grpc_python")]
        if protoc.main(
            ["protoc", f"-Iobsray/wire/protos={HERE}", *outputs, f"obsray/wire/protos/{source.name}"]
        ):
            sys.exit(f"protoc failed on {source.name}")


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if len(sys.argv) > 1 else HERE.parent)
