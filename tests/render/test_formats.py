"""Text from a model stays text in every format."""

import html
import json
import re

import pytest
from markdown_it import MarkdownIt

from onnxfuse.render.html import to_html
from onnxfuse.render.inspection import inspection_report
from onnxfuse.render.json import to_json
from onnxfuse.render.markdown import escape, to_markdown
from onnxfuse.render.optimization import optimization_report
from onnxfuse.render.parity import parity_report
from onnxfuse.render.terminal import to_terminal
from onnxfuse.render.timing import timing_report
from onnxfuse.report.optimization import Report
from tests.render import records
from tests.render.records import AWKWARD, AWKWARD_SHOWN

DOCUMENTS = {
    "optimize": lambda name: optimization_report(records.report(name, input=name, verdict=name)),
    "mismatch": lambda name: optimization_report(records.failed_report(name)),
    "verify": lambda name: parity_report(records.failed_parity(name), name, name),
    "bench": lambda name: timing_report(records.benchmark(name)),
    "inspect": lambda name: inspection_report(records.inspection(name)),
}
each_document = pytest.mark.parametrize("document", DOCUMENTS.values(), ids=DOCUMENTS)


def markdown_as_html(document):
    return MarkdownIt().enable(["table", "strikethrough"]).render(to_markdown(document))


def tags(page):
    return re.findall(r"<(/?\w+)", page)


@each_document
def test_terminal(document):
    text = to_terminal(document(AWKWARD))
    assert AWKWARD_SHOWN in text
    assert text.replace("\n", "").isprintable()
    assert text.count("\n") == to_terminal(document("plain")).count("\n")


@each_document
@pytest.mark.parametrize("render", [to_html, markdown_as_html])
def test_markup(document, render):
    page = render(document(AWKWARD))
    assert tags(page) == tags(render(document("plain")))
    assert AWKWARD_SHOWN in html.unescape(page)


def test_colour_comes_only_when_asked_for(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    document = DOCUMENTS["mismatch"]("y")
    assert "\x1b" not in to_terminal(document)
    assert to_terminal(document, colour=True).splitlines()[-1].startswith("\x1b[1;31m")


def test_markdown_leaves_ordinary_names_readable():
    assert escape("past_key_values.0.key: --max-size") == "past_key_values.0.key: --max-size"


@pytest.mark.parametrize("render", [to_terminal, to_markdown, to_html])
def test_a_report_that_ended_before_loading_has_its_verdict(render):
    report = Report("in.onnx", None, "fused", "cpu", exit_code=2, verdict="No such file")
    assert "No such file" in render(optimization_report(report))


def test_json_is_strict_and_keeps_names_exactly():
    parity = records.passed_parity()
    parity.outputs = [records.output(AWKWARD, max_abs_error=float("inf"), cosine=float("nan"))]
    text = to_json(records.report(parity=parity).to_dict())
    (found,) = json.loads(text, parse_constant=pytest.fail)["parity"]["outputs"]
    assert (found["name"], found["max_abs_error"], found["cosine"]) == (AWKWARD, None, None)
