"""Count the nodes that each tool leaves of the vision models, in standard ops, as Markdown.

python scripts/vision_nodes.py DEPLOYED_DIR PEER_PYTHON
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from markdown_table import table_head, table_row
from measures import census

MODELS = """channels-last convnext detector keras-efficientnet keras-mobilenet swin unet vae yolo8
yolo11"""
PEERS = ("onnxsim", "onnxslim", "ort-basic")


def counts(model: Path, peer_python: str) -> list[int]:
    peer = [peer_python, str(Path(__file__).parent / "benchmarking" / "peers.py")]
    ours = [sys.executable, "-m", "onnxfuse", "optimize", "--target", "onnx"]
    found = [census(model).nodes]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.onnx")
        for command in (ours, *([*peer, tool] for tool in PEERS)):
            subprocess.run([*command, model, output], check=True, capture_output=True)
            found.append(census(output).nodes)
    return found


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(table_head(["Model", "Original", "`--target onnx`", *PEERS]))
    for name in MODELS.split():
        cells = counts(Path(sys.argv[1], name, "model.onnx"), sys.argv[2])
        print(table_row([name, *cells]), flush=True)
