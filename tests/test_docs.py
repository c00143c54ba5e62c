"""Runs the examples in the README and in docs/, and follows their links.

Every Python block and every `onnxfuse` command with arguments runs, wherever it stands on its page.
A command must exit with 0, unless it ends in a comment such as `# exit 2`.
"""

import json
import os
import re
import shlex
import shutil
import sys
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx.parser
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from onnx.numpy_helper import from_array, to_array
from PIL import Image

import onnxfuse
from onnxfuse.cli import main
from onnxfuse.ops import OPS
from onnxfuse.options import Options
from onnxfuse.report import inspection, optimization, parity, timing
from onnxfuse.report.program import ProgramResult
from tests.support import runtime
from tests.support.networks import TOKENIZER

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LANGUAGES = ("sh", "yaml", "python", "toml", "text", "json")
CALL = re.compile(rf"(?<![\w/-])onnxfuse +(?:{'|'.join(main.commands)}|--\w+)\b")
# A toml block that starts with a comment such as "# patterns.toml" is saved under that name.
FILE_NAME = re.compile(r"# ([\w-]+\.toml)\n")
# Flags whose value must exist before the command runs.
READS = ("--inputs", "--tokenizer", "--patterns", "--custom-op-library", "--runtime-python")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def copy_of(source):
    return lambda path: shutil.copy(ROOT / source, path)


def tokens(seed):
    ids = np.random.default_rng(seed).integers(1, 256, (2, 9))
    ids[1, 6:] = 0
    return lambda path: np.savez(path, input_ids=ids, attention_mask=np.sign(ids))


def this_interpreter(path):
    # A link would leave the virtual environment behind.
    path.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n', encoding="utf-8")
    path.chmod(0o755)


def photos(path):
    path.mkdir()
    Image.effect_noise((40, 30), 50).save(path / "noise.png")
    Path("preprocessor_config.json").write_text('{"size": 32}', encoding="utf-8")


def text_with_its_tokenizer(path):
    path.write_text("red fox\nfox\n", encoding="utf-8")
    STAND_INS["tokenizer.json"](Path("tokenizer.json"))


def detector(path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[N,3,H,W] images) => (float[N,1,H,W] output0) <float[1,3,1,1] w = {1, 2, 3}> {
            "/model.22/cv2.2/Conv_output_0" = Conv (images, w)
            output0 = Sigmoid ("/model.22/cv2.2/Conv_output_0") }""")
    onnx.save(model, path)


PROGRAM = """import pathlib, sys, numpy, onnxruntime
path = pathlib.Path(sys.argv[1])
session = onnxruntime.InferenceSession(path / "model.onnx" if path.is_dir() else path)
ids = numpy.random.default_rng(0).integers(1, 256, (40, 6))
states = session.run(None, {"input_ids": ids, "attention_mask": numpy.sign(ids)})[0]
print(*states[:, 1].argmax(1), f"{states.std():.4f}", sep="\\n")
"""


def program(path):
    path.write_text(PROGRAM, encoding="utf-8")


def folder_of_one(path):
    path.mkdir()
    shutil.copy(ROOT / "models/tiny_bert.onnx", path / "model.onnx")


def classifier(path):
    folder = path.parent if path.suffix else path
    folder.mkdir(exist_ok=True)
    model = onnx.load(ROOT / "models/tiny_classifier.onnx")
    # Its random weights favour one label, which a budget would take for background.
    ids = token_ids(0)
    (outputs,) = runtime.run(model, [{"input_ids": ids, "attention_mask": np.sign(ids)}])
    (bias,) = (each for each in model.graph.initializer if each.name == "classifier.bias")
    bias.CopyFrom(from_array(to_array(bias) - outputs["logits"].mean(axis=0), bias.name))
    onnx.save(model, folder / "model.onnx")
    words = {f"w{number}": number for number in range(256)}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "w0"}
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER | {"model": model}), "utf-8")


def token_ids(seed):
    return np.random.default_rng(seed).integers(1, 256, (360, 5))


def texts(seed):
    lines = [" ".join(f"w{each}" for each in row) for row in token_ids(seed)]
    return lambda path: path.write_text("\n".join(["text", *lines]), "utf-8")


def list_of_photos(path):
    photos(Path("photos"))
    path.write_text("image\nphotos/noise.png\n", encoding="utf-8")


# What takes the place of each file that an example expects its reader to have.
STAND_INS = {
    "in.onnx": copy_of("models/tiny_bert.onnx"),
    "model.onnx": copy_of("models/tiny_bert.onnx"),
    "converted.onnx": copy_of("models/tiny_bert.onnx"),
    "earlier.onnx": copy_of("tests/released/models/two_attention_forms.onnx"),
    "yolo.onnx": detector,
    "inputs.npz": tokens(0),
    "failing.npz": tokens(1),
    "a.npz": tokens(2),
    "b.npz": tokens(3),
    "c.npz": tokens(4),
    "sentences.txt": lambda path: path.write_text("red fox\nfox\n", encoding="utf-8"),
    "reviews.csv": lambda path: path.write_text("title,text\nfox,red fox\nred,fox\n", "utf-8"),
    "examples.txt": text_with_its_tokenizer,
    "tokenizer.json": lambda path: path.write_text(json.dumps(TOKENIZER), encoding="utf-8"),
    "photos": photos,
    "t5": lambda path: shutil.copytree(ROOT / "models", path),
    "rec.onnx": copy_of("models/tiny_bert.onnx"),
    "whisper": folder_of_one,
    **dict.fromkeys(["sentiment", "sentiment/model.onnx"], classifier),
    "examples.csv": texts(0),
    "unseen.csv": texts(1),
    "resnet/model.onnx": copy_of("models/tiny_convnet.onnx"),
    "photos.csv": list_of_photos,
    **dict.fromkeys(["evaluate.py", "read_lines.py", "transcribe.py"], program),
    "deploy/bin/python": this_interpreter,
}


def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def inline_parts(page):
    return [part for token in parse(page) for part in token.children or ()]


def commands(script):
    """Fails on a call that does not start its line, since that one would not be run."""
    lines = re.sub(r"\\\n|\n +(?=--)", " ", script).splitlines()
    found = [line.strip() for line in lines if CALL.search(line) or line.startswith("onnxfuse ")]
    assert [line for line in found if not line.startswith("onnxfuse ")] == []
    return found


def examples(page):
    """The kind, the line and the text of each example, in the order of the page."""
    for token in parse(page):
        if token.type in ("fence", "code_block"):
            assert token.type == "code_block" or token.info in LANGUAGES, token.content
            if token.info in ("python", "toml"):
                yield token.info, token.map[0] + 1, token.content
            else:
                yield from (("command", token.map[0], each) for each in commands(token.content))
        for part in token.children or ():
            # Two words alone are the name of a command.
            if part.type == "code_inline" and len(part.content.split()) > 2:
                calls = commands(part.content) if CALL.search(part.content) else ()
                yield from (("command", token.map[0], each) for each in calls)


def files_read(arguments):
    models = [
        each for each in arguments if re.fullmatch(r"\S+\.onnx(txt)?|t5|whisper|sentiment", each)
    ]
    scripts = re.findall(r"python (\w+\.py)", " ".join(arguments))
    flagged = [arguments[index + 1] for index, each in enumerate(arguments) if each in READS]
    given = [each.rpartition("=")[2] for each in flagged]
    return (models[:1] if arguments[0] == "optimize" else models) + given + scripts


def run(command):
    arguments = shlex.split(command, comments=True)[1:]
    for name in files_read(arguments):
        if not (path := Path(name)).exists():
            assert name in STAND_INS, f"{command}\nreads {name}, which has no stand-in"
            path.parent.mkdir(parents=True, exist_ok=True)
            STAND_INS[name](path)
    done = CliRunner().invoke(main, arguments, catch_exceptions=False)
    stated = re.search(r"# exit (\d+)", command)
    assert done.exit_code == (int(stated[1]) if stated else 0), f"{command}\n{done.stderr}"
    return done.stdout


@pytest.fixture
def in_a_clone(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with patch.dict(OPS):  # The tutorial defines an op.
        yield


@every_page
def test_the_examples_of_a_page_run(page, in_a_clone):
    namespace = {"__name__": "example"}
    for kind, line, text in examples(page):
        if kind == "command":
            run(text)
        elif kind == "python":
            # The blank lines make a traceback point into the page.
            exec(compile("\n" * line + text, page, "exec"), namespace)
        elif name := FILE_NAME.match(text):
            Path(name[1]).write_text(text, encoding="utf-8")


@pytest.mark.parametrize(
    "text",
    [
        "```sh\nonnxfuse inspect unknown.onnx\n```",
        "```sh\nonnxfuse optimise in.onnx out.onnx\n```",
        "```sh\nonnxfuse inspect in.onnx  # exit 2\n```",
        "```sh\ncd models && onnxfuse inspect tiny_bert.onnx\n```",
        "```py\nimport onnxfuse\n```",
        "```yaml\n- run: >\n    onnxfuse inspect in.onnx\n    --no-such-flag\n```",
        "    onnxfuse inspect in.onnx --no-such-flag",
        "Run `onnxfuse inspect in.onnx --no-such-flag`.",
    ],
)
def test_an_example_that_cannot_run_fails(text, in_a_clone):
    page = Path("page.md")
    page.write_text(text, encoding="utf-8")
    with pytest.raises(AssertionError):
        test_the_examples_of_a_page_run(page, in_a_clone)


def test_the_readme_shows_what_its_command_prints(in_a_clone):
    def steady(text):
        """Without the figures that depend on the processor and the installed onnxruntime."""
        return re.sub(r"(error|checked on) [\d.e-]+|\d+% of", "", text)

    fences = [token.content for token in parse(PAGES[0]) if token.type == "fence"]
    script, shown = next(pair for pair in pairwise(fences) if "Parity passed" in pair[1])
    (command,) = commands(script)
    assert steady(run(command)) == steady(shown)


def anchors(page):
    """As GitHub makes them of the headings."""
    parsed = parse(page)
    titles = (parsed[i + 1].content for i, each in enumerate(parsed) if each.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@every_page
def test_the_links_of_a_page_resolve(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        path = page.parent / name if name else page
        return path.exists() and (not anchor or anchor in anchors(path))

    links = filter(
        None, (part.attrGet("href") or part.attrGet("src") for part in inline_parts(page))
    )
    assert [link for link in links if "://" not in link and not resolves(link)] == []


def test_the_readme_links_every_page():
    links = {part.attrGet("href") for part in inline_parts(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in links] == []


def missing_from(page, names):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return [name for name in names if f"`{name}`" not in text]


def test_the_api_page_lists_every_name_and_keyword():
    assert missing_from("api.md", [*onnxfuse.__all__, *(f.name for f in fields(Options))]) == []


def test_the_commands_page_lists_every_report_field():
    records = (
        *(optimization.Report, optimization.ModelStats, optimization.RunsOn, optimization.Shrink),
        *(parity.Parity, parity.OutputParity, parity.Divergence, ProgramResult),
        *(timing.Benchmark, timing.CaseTiming, timing.Timing),
        *(inspection.Inspection, inspection.Cost),
    )
    assert missing_from("commands.md", [f.name for each in records for f in fields(each)]) == []
