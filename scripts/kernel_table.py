"""Write the table of onnxruntime's CPU kernels, from the registry of each release.

    python scripts/kernel_table.py PYTHON...

Each PYTHON is the interpreter of an environment with one release, and every minor release from
the profile's oldest on needs one. The table cannot tell forms of one op apart; those are the
features in onnxruntime.toml, and `runtime_matrix.py` runs them.
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import onnx_ir as ir
from onnx import defs

from onnxfuse.graph.nodes import kind_of
from onnxfuse.runtimes.releases import parse_release

TABLE = Path(__file__).parents[1] / "onnxfuse" / "runtimes" / "profiles" / "onnxruntime-cpu.toml"
TYPES = {f"tensor({dtype.name.lower()})": dtype.short_name() for dtype in ir.DataType if dtype}
DUMP = """
import json, onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as state
print(json.dumps({
    "release": ".".join(onnxruntime.__version__.split(".")[:2]),
    "kernels": [
        (k.domain, k.op_name, k.version_range, k.type_constraints)
        for k in state.get_all_opkernel_def() if k.provider == "CPUExecutionProvider"
    ],
    "schemas": [
        (s.domain, s.name, s.since_version, list(s.attributes), [i.typeStr for i in s.inputs])
        for s in state.get_all_operator_schema()
    ],
}))
"""


def kernels_in(dump: dict) -> dict[tuple[str, int], set[str]]:
    """For each op and version with a kernel, the types of the input that `typed_input` picks."""
    inputs = defaultdict(dict)
    for domain, op_type, version, _, types in dump["schemas"]:
        inputs[domain, op_type][version] = types
    found = defaultdict(set)
    for domain, op_type, (first, last), constraints in dump["kernels"]:
        for version, types in inputs[domain, op_type].items():
            # A kernel with an open end serves only the version that it was written for.
            if version == first or first < version <= last < 2**31 - 1:
                constraint = types[-1 if op_type == "Where" else 0] if types else None
                names = constraints.get(constraint, [constraint])
                found[kind_of(domain, op_type), version] |= {TYPES[n] for n in names if n in TYPES}
    return found


def inline(table: dict) -> str:
    pairs = (
        f"{json.dumps(key)} = {inline(value) if isinstance(value, dict) else json.dumps(value)}"
        for key, value in table.items()
    )
    return f"{{ {', '.join(pairs)} }}" if table else "{}"


def kernel_rows(dumps: list[dict]) -> dict[str, dict]:
    found = [kernels_in(dump) for dump in dumps]
    arrivals, seen = defaultdict(dict), defaultdict(set)
    for index, dump in enumerate(dumps):
        for key, types in found[index].items():
            # A profile speaks for every later release too, and some have dropped a type.
            types = types.intersection(*(later.get(key, types) for later in found[index:]))
            if types - seen[key] or not arrivals[key]:
                arrivals[key][dump["release"]] = " ".join(sorted(types - seen[key]))
            seen[key] |= types
    with_kernels = {op for op, _ in arrivals}
    versions = {(kind_of(*schema[:2]), schema[2]) for schema in dumps[-1]["schemas"]}
    rows = defaultdict(dict)
    for op, version in sorted(versions | set(arrivals)):
        releases = arrivals.get((op, version), {})
        if op in with_kernels and releases != next(reversed(rows[op].values()), {}):
            rows[op][version] = releases
    return {op: {str(v): r for v, r in row.items()} for op, row in rows.items() if row}


def late_parts(dumps: list[dict], ops: dict) -> dict[str, dict[str, str]]:
    """onnxruntime adds attributes and inputs to its own ops without a new version."""
    known, late = {}, defaultdict(dict)
    for dump in dumps:
        for domain, op_type, _, attributes, inputs in dump["schemas"]:
            if domain == "com.microsoft" and (op := kind_of(domain, op_type)) in ops:
                parts = [*sorted(attributes), *(f"input {i}" for i in range(len(inputs)))]
                added = [part for part in parts if part not in known.setdefault(op, set(parts))]
                late[op] |= dict.fromkeys(added, dump["release"])
                known[op].update(added)
    return {op: parts for op, parts in sorted(late.items()) if parts}


def main(pythons: list[str]) -> None:
    dumps = [json.loads(subprocess.check_output([python, "-c", DUMP])) for python in pythons]
    dumps.sort(key=lambda dump: parse_release(dump["release"]))
    rows = {op: row for op, row in kernel_rows(dumps).items() if ".nchwc" not in op}
    absent = sorted(
        schema.name
        for schema in defs.get_all_schemas()
        if not schema.domain and schema.name not in {*rows, "Constant"}
        if not (schema.has_function or schema.has_context_dependent_function)
    )
    lines = [
        "# Written by scripts/kernel_table.py. For each op: from which opset on, from which",
        "# release on, which types of its first input have a kernel.",
        f"lacks = {json.dumps(' '.join(absent))}",
        "\n[kernels.cpu]",
        *(f"{json.dumps(op)} = {inline(row)}" for op, row in rows.items()),
        "\n[late_parts]",
        *(f"{json.dumps(op)} = {inline(parts)}" for op, parts in late_parts(dumps, rows).items()),
    ]
    TABLE.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
