"""Lists what users can rely on, for whichever onnxfuse is imported.

To record a release, run this file with that release's source first on PYTHONPATH.
"""

import dataclasses
import inspect
import json
import shutil
import tempfile
import typing
from contextlib import chdir
from pathlib import Path

import click
import numpy as np
import onnx
from click.testing import CliRunner

import onnxfuse
from onnxfuse.cli import main
from onnxfuse.options import Options, VerifyOptions

# The second product is needed twice, so its fusion is declined.
MODEL = """<ir_version: 8, opset_import: ["" : 17]>
g (float[B,2] x) => (float[B,2] y, float[B,2] n)
<float[2,2] w = {1, 2, 3, 4}, float[2,2] v = {4, 1, 3, 2}, float[2] b = {0.5, BIAS}> {
    m = MatMul(x, w)
    h = Add(m, b)
    n = MatMul(h, v)
    y = Add(n, b)
}"""
COMMAND_LINES = {
    "optimize": "optimize a.onnx out.onnx --require gemm-bias",
    "optimize with a precision": "optimize wide.onnx out.onnx --precision fp16",
    "optimize with a missed gate": "optimize a.onnx out.onnx --no-verify --max-size 1",
    "optimize a missing file": "optimize missing.onnx out.onnx",
    "verify equal models": "verify a.onnx a.onnx",
    "verify different models": "verify a.onnx b.onnx",
    "verify what cannot run": "verify opaque.onnx opaque.onnx",
    "inspect": "inspect a.onnx",
    "bench": "bench a.onnx b.onnx --seconds 0.01 --profile",
    "optimize a folder": "optimize folder out",
    "verify folders": "verify folder folder",
    "inspect a folder": "inspect folder",
    "optimize for runtimes": "optimize a.onnx o.onnx --runtime openvino --runtime onnxruntime:1.20",
    "optimize in place": "optimize wide.onnx wide.onnx --external-data --strip",
    "optimize with edits": "optimize a.onnx out.onnx --outputs n --start-at h --rename n=z "
    "--io-type n=float16 --fix-dim B=2",
    "optimize with a shape": "optimize a.onnx out.onnx --input-shape x=3,2 --opset 13",
    "verify with a budget": "verify a.onnx b.onnx --max-error 10",
    "verify and save the input": "verify a.onnx b.onnx --save-failing failing.npz",
    "verify against expected outputs": "verify a.onnx --inputs x.npz --expect y.npz",
}
# The keys of these are names from the model, not fields.
TALLIES = {"ops", "weight_bytes", "fusions", "simplifications", "wrappers", "saved_bytes"}
TALLIES |= {"opsets", "dims", "kept_wide"}


def public_names():
    return sorted(onnxfuse.__all__)


def _exported(test):
    return {name: each for name in public_names() if test(each := getattr(onnxfuse, name))}


def _public(owner):
    return [name for name in dir(owner) if not name.startswith("_")]


def _parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name, "required": _is_required(each)}
        for each in inspect.signature(function).parameters.values()
    ]


def _is_required(parameter):
    variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    return parameter.default is parameter.empty and not variadic


def signatures():
    found = _exported(inspect.isfunction)
    for name, owner in _exported(dataclasses.is_dataclass).items():
        members = {f"{name}.{member}": getattr(owner, member) for member in _public(owner)}
        found |= {name: owner} | {k: v for k, v in members.items() if inspect.isroutine(v)}
    return {name: _parameters(each) for name, each in found.items()}


def keywords():
    takes = {"optimize": Options, "verify": VerifyOptions}
    return {name: [f.name for f in dataclasses.fields(each)] for name, each in takes.items()}


def _records_in(hint):
    if dataclasses.is_dataclass(hint):
        yield hint
        parts = typing.get_type_hints(hint).values()
    else:
        parts = typing.get_args(hint)
    for part in parts:
        yield from _records_in(part)


def attributes():
    """Of the exported classes, and of every record that a result holds."""
    result = typing.get_type_hints(onnxfuse.optimize)["return"]
    of_folder = typing.get_type_hints(onnxfuse.optimize_folder)["return"]
    classes = [*_exported(inspect.isclass).values(), *_records_in(of_folder), result]
    inherited = {*dir(Exception), *dir(tuple)}
    return {
        each.__name__: sorted(
            {*_public(each), *getattr(each, "__dataclass_fields__", ())} - inherited
        )
        for each in classes
    }


def _usage(parameter):
    if isinstance(parameter, click.Argument):
        return [f"argument {parameter.human_readable_name}"]
    forms = [""] if parameter.is_flag else [" VALUE"]
    forms += [" ..."] if parameter.multiple else []
    forms += [f" {choice}" for choice in getattr(parameter.type, "choices", ())]
    return [name + form for name in parameter.opts for form in forms]


def commands():
    return {
        name: [form for parameter in command.params for form in _usage(parameter)]
        for name, command in {"onnxfuse": main, **main.commands}.items()
    }


def error_exit_codes():
    errors = _exported(lambda each: hasattr(each, "exit_code") and issubclass(each, Exception))
    return {name: each.exit_code for name, each in errors.items()}


def rule_names():
    from onnxfuse.rules import catalog

    return [each.name for each in catalog()]


def fields_of(value, path=""):
    """Each field as `parity.outputs[].name: str`. A null says nothing of the type."""
    if isinstance(value, list):
        return {f"{path}: list"}.union(*(fields_of(item, f"{path}[]") for item in value))
    if isinstance(value, dict) and path.rpartition(".")[2] not in TALLIES:
        inner = (fields_of(item, f"{path}.{key}".lstrip(".")) for key, item in value.items())
        return ({path} - {""}).union(*inner)
    kind = "number" if type(value) in (int, float) else type(value).__name__
    return {path} if value is None else {path, f"{path}: {kind}"}


def run(line):
    """The exit code of a command line, and the fields of its JSON report."""
    texts = {
        "a": MODEL.replace("BIAS", "1"),
        "b": MODEL.replace("BIAS", "2"),
        "wide": f"""<ir_version: 8, opset_import: ["" : 17]>
            g (float[2,128] x) => (float[2,128] y)
            <float[128,128] w = {{{", ".join(str(n % 7) for n in range(128 * 128))}}}>
            {{ y = MatMul(x, w) }}""",
        "opaque": """<ir_version: 8, opset_import: ["" : 17, "test" : 1]>
            g (float[2] x) => (float[2] y) { y = test.Unknown(x) }""",
    }
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name, text in texts.items():
            onnx.save(onnx.parser.parse_model(text), f"{name}.onnx")
        Path("folder").mkdir()
        shutil.copy("a.onnx", "folder")
        Path("folder/config.json").write_text("{}")
        np.savez("x.npz", x=np.float32([[0, 0]]))
        np.savez("y.npz", n=np.float32([[5, 2.5]]))
        result = CliRunner().invoke(main, f"{line} --report r.json", catch_exceptions=False)
        report = json.loads(Path("r.json").read_text(encoding="utf-8"))
    return {"exit_code": result.exit_code, "fields": sorted(fields_of(report))}


if __name__ == "__main__":
    parts = public_names, signatures, keywords, attributes, commands, error_exit_codes, rule_names
    surface = {part.__name__: part() for part in parts}
    surface["runs"] = {name: {"line": line, **run(line)} for name, line in COMMAND_LINES.items()}
    print(json.dumps(surface, indent=1))
