"""The `sitecustomize` of each Python process of the program. It imports no library early."""

from __future__ import annotations

import importlib
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

PACKAGE, ORDER_FILE = "_onnxfuse_inside", "order.json"
_HERE = Path(__file__).parent


def _watch(onnxruntime: Any) -> None:
    sessions = importlib.import_module(f"{PACKAGE}.sessions")
    sessions.watch(onnxruntime, json.loads((_HERE / ORDER_FILE).read_text("utf-8")))


class _OnImport:
    """Watches onnxruntime as soon as the program has imported it."""

    is_asking = False

    def find_spec(self, name: str, *_rest: object) -> Any:
        if name != "onnxruntime" or self.is_asking:
            return None
        self.is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_asking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def then_watch(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # One loader may serve many modules.
                    _watch(module)

            spec.loader.exec_module = then_watch
        return spec


def _start() -> None:
    # The package stays importable after its folder has left the path.
    importlib.import_module(PACKAGE)
    sys.path[:] = [each for each in sys.path if Path(each) != _HERE]
    if "onnxruntime" in sys.modules:  # A .pth file has imported it.
        _watch(sys.modules["onnxruntime"])
    else:
        sys.meta_path.insert(0, _OnImport())

    # The user's own module of this name runs as it would without ours.
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _start()
