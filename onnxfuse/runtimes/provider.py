"""One of onnxruntime's execution providers, as its file in profiles/providers/ tells of it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

from onnxfuse.options import CPU
from onnxfuse.runtimes.features import Feature
from onnxfuse.runtimes.integers import fast_integers_in
from onnxfuse.runtimes.tables import Kernels, kernels_in, profile_file, read_profile


class Provider:
    """The CPU takes the nodes that a provider leaves, so its runtime's limits hold for it too."""

    def __init__(self, name: str, data: Mapping[str, Any]) -> None:
        self.name = name
        self.title: str = data.get("title", name)
        self.was_run: bool = data.get("was_run", True)
        # Nodes above this opset go to the CPU.
        self.highest_opset: int | None = data.get("highest_opset")
        self.features = frozenset(Feature[each.upper()] for each in data["features"].split())
        self.takes_branches_whole: bool = data.get("takes_branches_whole", False)
        self.fast_integers = fast_integers_in(data)
        # Kernels that are wrong on some inputs. An input keeps its own, and none is added.
        self.withheld = frozenset(data.get("withheld", "").split())
        # Ops that it takes, and then fails on.
        self.breaks = frozenset(data.get("breaks", "").split())
        self.uncapturable = frozenset(data.get("uncapturable", "").split())
        self.ops: Mapping[str, Any] = data["kernels"]

    def kernels(self, op: str, opset: int) -> Kernels:
        return kernels_in(self.ops.get(op, {}), opset)


@cache
def provider_named(name: str) -> Provider:
    if name == CPU:
        # Its kernels and features are those in each runtime's own file.
        features = " ".join(each.name for each in Feature)
        return Provider(CPU, {"title": "CPU", "features": features, "kernels": {}})
    own = f"providers/{name}"
    return Provider(name, read_profile(own if profile_file(own).is_file() else "providers/other"))
