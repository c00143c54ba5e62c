import re
from dataclasses import fields, replace
from pathlib import Path

import click
import pytest

from onnxfuse.cli import main, values
from onnxfuse.options import Options
from tests.render import records

EVERY_FLAG = """--target ort --runtime opencv:4 --runtime nxrt --runtime-python py
    --opset 17 --disable gelu --disable layernorm,attention
    --patterns p.toml --outputs a,b --fix-dim batch=1 --freeze-initializers --skip-padding --tune
    --start-at h --input-shape x:0=N,3,-1 --input-shape z=1x3x8 --rename a=c --io-type b=Int32
    --precision int8 --max-error 0.05 --min-top1 0.9 --min-cosine 0.99 --last-token
    --min-order 0.9 --output-kind y=classes:1 --prune --keep-float Conv
    --strip --external-data --inputs x.npz --inputs ids=i.npy
    --tokenizer t.json --preprocessor p.json --expect y.npz
    --columns a,b --columns x=c,d --image-size 48x320 --image-scale 1/4 --image-mean 1,2,3
    --image-std 2 --channel-order BGR
    --dim past=0 --range x=-1:2.5 --seed 7 --provider cuda --custom-op-library ops.so --timeout 9
    --rtol 1e-3 --atol 1e-5 --atol a=b=0.1 --save-failing bad.npz --no-verify
    --run judge --save-inputs calls --min-same 0.9 --max-drop 0 --max-rise 2
    --require gelu --require attention=6 --max-size 50MB --min-speedup 1.1 --dry-run"""


@pytest.fixture
def options_of(cli, use_pipeline):
    def parse(flags):
        seen = []
        use_pipeline(lambda _source, _output, options: seen.append(options) or records.report())
        assert cli(f"optimize in.onnx out.onnx {flags}").exit_code == 0
        return replace(seen[0], progress=Options.progress)

    return parse


def test_every_flag_reaches_its_field(options_of):
    assert options_of(EVERY_FLAG) == Options(
        target="ort",
        runtimes=("opencv:4", "nxrt"),
        runtime_pythons=("py",),
        opset=17,
        disable=["gelu", "layernorm", "attention"],
        patterns=("p.toml",),
        outputs=["a", "b"],
        start_at=["h"],
        input_shapes={"x:0": ["N", 3, -1], "z": [1, 3, 8]},
        renames={"a": "c"},
        io_types={"b": "int32"},
        fix_dims={"batch": 1},
        freeze_initializers=True,
        skip_padding=True,
        tune=True,
        precision="int8",
        keep_float=("Conv",),
        prune=True,
        max_error=0.05,
        min_top1=0.9,
        min_cosine=0.99,
        min_order=0.9,
        output_kinds={"y": "classes:1"},
        last_token=True,
        strip=True,
        external_data=True,
        inputs=("x.npz", "ids=i.npy"),
        tokenizer="t.json",
        preprocessor="p.json",
        columns=["a", "b", {"x": ["c", "d"]}],
        image_size=[48, 320],
        image_scale=0.25,
        image_mean=[1, 2, 3],
        image_std=[2],
        channel_order="bgr",
        expect=("y.npz",),
        dims={"past": 0},
        ranges={"x": (-1, 2.5)},
        seed=7,
        provider="cuda",
        custom_op_libraries=("ops.so",),
        timeout=9,
        rtol=1e-3,
        atol={"*": 1e-5, "a=b": 0.1},
        save_failing="bad.npz",
        run="judge",
        save_inputs="calls",
        min_same=0.9,
        max_drop=0,
        max_rise=2,
        verify=False,
        require={"gelu": 1, "attention": 6},
        max_size=50_000_000,
        min_speedup=1.1,
        dry_run=True,
    )


def test_every_field_has_a_flag_with_the_librarys_default(options_of):
    flagged, plain, library = options_of(EVERY_FLAG), options_of(""), Options()
    for name in {field.name for field in fields(Options)} - {"progress", "evaluate"}:
        assert getattr(flagged, name) != getattr(library, name), name
        assert (getattr(plain, name) or None) == (getattr(library, name) or None), name


@pytest.mark.parametrize(
    ("text", "count"),
    [("123", 123), ("1.1GB", 1_100_000_000), ("512 KiB", 524_288), ("2m", 2_000_000), ("7B", 7)],
)
def test_sizes(text, count):
    assert values.byte_count(text) == count


@pytest.mark.parametrize(
    "flag",
    [
        *("--dim batch", "--dim =3", "--dim batch=-1", "--fix-dim batch=1.5", "--require gelu=x"),
        *("--range x=1", "--range x=2:1", "--range x=0:inf", "--rtol nan", "--atol y=-1"),
        *("--max-size big", "--timeout 0", "--outputs a,,b", "--target gpu", "--opset 0"),
        *("--input-shape x:1,3", "--rename a", "--rename a=b --rename a=c", "--io-type int32"),
        *("--image-size 0", "--image-scale 1/0", "--image-mean a", "--columns x="),
        "--no-such-flag",
    ],
)
def test_a_bad_flag_gets_exit_2_and_one_line_that_names_it(cli, flag):
    result = cli(f"optimize in.onnx out.onnx {flag}")
    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert flag.split()[0] in line


def test_only_a_dry_run_may_leave_out_the_output(cli):
    result = cli("optimize in.onnx")
    assert result.exit_code == 2
    assert "--dry-run" in result.stderr


def test_the_manual_has_every_flag_and_no_other():
    manual = (Path(__file__).parents[2] / "docs" / "commands.md").read_text(encoding="utf-8")
    params = [param for command in main.commands.values() for param in command.params]
    flags = {param.opts[0] for param in params if isinstance(param, click.Option)}
    assert set(re.findall(r"--[a-z][a-z0-9-]+", manual)) - {"--help", "--version"} == flags
