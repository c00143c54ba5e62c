"""Runs what the profiles claim, in real runtimes.

The installed ones are always tried. ONNXFUSE_TEST_PYTHONS adds the interpreters of further
environments, separated as in PATH; `.ci/run` gives it onnxruntime's oldest release and 1.20.1.
"""

import functools
import itertools
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from click.testing import CliRunner

import onnxfuse
from onnxfuse.cli import main
from onnxfuse.graph.facts import Facts
from onnxfuse.graph.nodes import split_kind
from onnxfuse.inspection import inspect
from onnxfuse.runtimes.profile import Profile
from onnxfuse.runtimes.releases import parse_release
from onnxfuse.runtimes.runtime import runtime_named
from scripts import kernel_table
from scripts.matrix import subjects
from scripts.matrix.environments import Python
from scripts.matrix.trials import Trials, distance, faults_of
from tests.runtimes.forms import form
from tests.support.check import op_counts

OLD = [each for each in os.environ.get("ONNXFUSE_TEST_PYTHONS", "").split(os.pathsep) if each]
RELEASED = Path(__file__).parents[1] / "released" / "models"

ML = "ai.onnx.ml"
TREE = """TreeEnsembleRegressor<n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
    nodes_featureids = [0, 0, 0], nodes_modes = ["BRANCH_LT", "LEAF", "LEAF"],
    nodes_values = [0.25, 0.0, 0.0], nodes_truenodeids = [2, 0, 0], nodes_falsenodeids = [1, 0, 0],
    target_treeids = [0, 0], target_nodeids = [1, 2], target_ids = [0, 0],
    target_weights = [3.0, -1.0]>"""
OF_OTHER_DOMAINS = [
    (ML, TREE),
    (ML, "Binarizer"),
    (ML, "Scaler<offset = [1.0], scale = [2.0]>"),
    ("com.microsoft", "Gelu"),
]

every_onnxruntime = pytest.mark.parametrize("python", [sys.executable, *OLD])


def needs(runtime):
    return pytest.mark.skipif(not find_spec(runtime), reason=f"{runtime} is not installed")


@pytest.fixture(scope="module")
def here():
    python = Python(optimize=False)
    yield python
    python.close()


@pytest.fixture(scope="module")
def trials_of(here, tmp_path_factory):
    """The runtimes share a group's feeds, its expected results and its default outputs."""
    folder = functools.partial(tmp_path_factory.mktemp, "matrix")
    return functools.cache(lambda group: [Trials(each, here, folder()) for each in group(folder())])


@pytest.fixture
def start():
    started = []
    yield lambda *given, **more: started.append(Python(*given, **more)) or started[-1]
    for each in started:
        each.close()


def one_node(domain, version, node, standard):
    """A model need not import the standard domain at all."""
    imports = f'"{domain}" : {version}' + (f', "" : {standard}' if standard else "")
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: [{imports}]>
        g (float[N, 1] x) => (float[N, 1] y) {{ y = {domain}.{node}(x) }}""")


def profile_of(there):
    return Profile(runtime_named(there.runtime), parse_release(there.version))


@pytest.mark.slow
@pytest.mark.parametrize("group", [subjects.forms, subjects.examples])
@pytest.mark.parametrize(
    ("python", "runtime"),
    [
        *((each, "onnxruntime") for each in OLD),
        *(pytest.param(sys.executable, each, marks=needs(each)) for each in ("openvino", "nxrt")),
    ],
)
def test_an_output_runs_alike_wherever_its_input_ran(python, runtime, group, trials_of, start):
    there = start(python, runtime=runtime)
    # To save time, only one old release runs the other targets. scripts/matrix runs them all.
    every_target = python not in OLD[:-1]
    trials = [each.run(there, every_target=every_target) for each in trials_of(group)]
    assert faults_of(trials) == []
    assert sum(each.input_ran for each in trials) > len(trials) / 2


@pytest.mark.parametrize(
    ("flags", "due", "fault"),
    [
        ({"precision": "int4", "target": "onnx"}, None, "refused: --precision int4"),
        ({"precision": "int4", "target": "onnx"}, "another cause", "refused: --precision int4"),
        ({"precision": "int8"}, "any cause", "not refused"),
    ],
)
def test_the_matrix_expects_each_refusal(flags, due, fault, here, start, tmp_path, monkeypatch):
    monkeypatch.setattr("scripts.matrix.trials.due_refusal", lambda *_: due)
    model, feed = form("wide_layers")
    onnx.save(model, path := tmp_path / "in.onnx")
    trials = Trials(subjects.Subject("wide", path, feed, flags), here, tmp_path)
    assert fault in trials.run(start(sys.executable), every_target=False).faults[0]


@every_onnxruntime
def test_it_reads_the_opset_and_the_ir_version_of_its_profile(python, start, tmp_path):
    there = start(python)
    profile = profile_of(there)
    model = onnx.parser.parse_model(f"""
        <ir_version: {profile.ir_version}, opset_import: ["" : {profile.opset}]>
        g (float[2] x) => (float[2] y) {{ y = Neg(x) }}""")
    onnx.save(model, tmp_path / "model.onnx")
    assert there.run(tmp_path / "model.onnx", {"x": np.float32([1, 2])})["y"].tolist() == [-1, -2]


@every_onnxruntime
def test_it_has_every_kernel_of_its_profile(python, start):
    profile = profile_of(start(python))
    dump = json.loads(subprocess.check_output([python, "-c", kernel_table.DUMP]))
    registry, checked, missing = kernel_table.kernels_in(dump), 0, []
    for op, version in (each for each in list(registry) if each[1] <= profile.opset):
        for dtype, since in profile.runtime.kernels(op, version).items():
            if dtype is not None and since <= profile.release:
                checked += 1
                missing += [] if dtype.short_name() in registry[op, version] else [(op, dtype)]
    assert checked > 1000 and missing == []


@every_onnxruntime
def test_its_profile_denies_no_kernel_that_it_has(python, start):
    profile = profile_of(start(python))
    dump = json.loads(subprocess.check_output([python, "-c", kernel_table.DUMP]))
    denied, registry = [], kernel_table.kernels_in(dump)
    for op, version in registry:
        node = ir.Node(*split_kind(op), [ir.Value()])
        needed = profile.needs(node, Facts(profile.opset), version)
        denied += [(op, version) for each in needed if each.since > profile.release]
    assert len(registry) > 400 and denied == []


@every_onnxruntime
@pytest.mark.parametrize("standard", [None, 13])
def test_an_op_of_another_domain_goes_by_that_domain(python, standard, start, tmp_path):
    there, path, seen = start(python), tmp_path / "model.onnx", set()
    for (domain, node), version in itertools.product(OF_OTHER_DOMAINS, range(1, 7)):
        onnx.save(one_node(domain, version, node, standard), path)
        runs = not isinstance(there.run(path, {"x": np.float32([[-1], [1]])}), str)
        (said,) = inspect(path, runtimes="onnxruntime").runs_on
        first = parse_release(said.since or "999") if said.limit else ()
        # `inspect` tells of no release before the default one.
        if profile_of(there).release >= (1, 18) or said.limit:
            assert (first <= profile_of(there).release) == runs, (node, version, said)
        seen.add(runs)
    assert seen == {True, False}


@every_onnxruntime
@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("standard", [None, 13])
def test_a_tree_is_written_for_a_release_that_runs_it(python, version, standard):
    model = one_node(ML, version, TREE, standard)
    report = onnxfuse.optimize(model, runtime_pythons=python).report
    assert report.parity.status == "passed" and report.runs_on[0].limit is None


@pytest.mark.parametrize(
    ("domain", "is_claimed"), [("ai.onnx.preview.training", False), ("com.example", True)]
)
def test_only_a_domain_of_the_users_own_is_left_to_their_library(domain, is_claimed):
    said = inspect(one_node(domain, 1, "Momentum", 13), runtimes="onnxruntime").runs_on[0]
    assert (said.since is not None) == is_claimed


def test_a_version_of_a_domain_that_is_too_new_is_named():
    with pytest.raises(onnxfuse.InputError, match=r"1\.16 does not run ai\.onnx\.ml opset 4"):
        onnxfuse.optimize(one_node(ML, 4, TREE, 13), runtimes="onnxruntime:1.16")


@pytest.mark.parametrize("python", OLD)
def test_verify_sees_what_an_old_release_makes_of_overloads(python, tmp_path):
    source = RELEASED / "two_attention_forms.onnxtxt"
    words = ["verify", str(source), str(source.with_suffix(".onnx"))]
    assert CliRunner().invoke(main, words).exit_code == 0
    assert CliRunner().invoke(main, [*words, "--runtime-python", python]).exit_code == 1
    words = ["optimize", str(source), str(tmp_path / "out.onnx"), "--runtime-python", python]
    assert CliRunner().invoke(main, words).exit_code == 0


@needs("openvino")
@pytest.mark.parametrize("others", [[], ["onnxruntime:1.23"]])
def test_openvino_gets_no_attention_inside_an_if(others, here, start, tmp_path):
    """There, the first run on an empty cache reads memory that nothing wrote."""
    there = start(sys.executable, runtime="openvino")
    (subject,) = (each for each in subjects.examples(tmp_path) if each.name == "tiny_decoder")
    path, runtimes = tmp_path / "out.onnx", [f"openvino:{there.version}", *others]
    onnxfuse.optimize(subject.path, path, runtimes=runtimes, verify=False)
    counts = op_counts(onnx.load(path))
    assert (counts["Attention"], counts["If"]) == (2, 0)
    assert distance(here.run(subject.path, subject.feed), there.run(path, subject.feed)) < 1e-4

    onnxfuse.optimize(subject.path, path, target="onnx", verify=False)
    with pytest.raises(onnxfuse.InputError, match="cache in its branch"):
        onnxfuse.optimize(path, runtimes=runtimes, verify=False)
