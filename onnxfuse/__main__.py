"""`python -m onnxfuse`."""

from onnxfuse.cli import main

if __name__ == "__main__":
    main(prog_name="onnxfuse")
