"""The HTML report, measured in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from onnxfuse.render.html import to_html
from onnxfuse.render.optimization import optimization_report
from tests.render import records

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not BROWSER, reason="chromium is not on PATH")

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]
WIDTHS = (1200, 400)
# The report runs no script, so a page around it takes the measurements.
PROBE = """<meta charset="utf-8"><pre id="found"></pre><script>
onload = () => found.textContent = JSON.stringify(Array.from(frames, frame => {
  const page = frame.document, all = selector => [...page.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  return {
    text: page.body.innerText,
    verdictBottom: box(page.querySelector(".verdict")).bottom,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    outside: all("script, img, link, iframe, [src], [href]").length,
    bars: Object.fromEntries(all(".chart div").map(row =>
      [row.firstChild.textContent, [...row.querySelectorAll("i")].map(bar => box(bar).width)])),
    spare: all("svg g").map(g =>
      box(g.querySelector("rect")).width - box(g.querySelector("text")).width),
    drawingHeights: all("svg").map(svg => box(svg).height),
  };
}));
</script>"""


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    report = html.escape(to_html(optimization_report(records.report(records.AWKWARD))))
    frames = "".join(f'<iframe width={w} height=800 srcdoc="{report}"></iframe>' for w in WIDTHS)
    probe = folder / "probe.html"
    probe.write_text(PROBE + frames, encoding="utf-8")
    command = [BROWSER, *FLAGS, f"--user-data-dir={folder}", "--dump-dom", probe.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    found = json.loads(html.unescape(re.search(r'<pre id="found">(.*?)</pre>', dom, re.DOTALL)[1]))
    return dict(zip(WIDTHS, found, strict=True))


@pytest.fixture(params=WIDTHS)
def view(request, views):
    return views[request.param]


def test_the_verdict_is_on_the_first_screen_and_nothing_sticks_out(view):
    assert "Verified and saved." in view["text"]
    assert 0 < view["verdictBottom"] < 300
    assert view["overflow"] <= 0


def test_names_are_text_and_the_page_needs_nothing_else(view):
    assert records.AWKWARD_SHOWN in view["text"]
    assert view["outside"] == 0


def test_bars_are_to_scale(view):
    bars = view["bars"]
    assert bars["MatMul"][0] / bars["ReduceMean"][0] == pytest.approx(16 / 10, rel=0.02)
    assert bars["ReduceMean"][1] == 0
    before, after = bars["all, on disk"]
    assert after / before == pytest.approx(480 / 505, rel=0.01)


def test_both_drawings_show_and_labels_fit_their_boxes(view):
    before, after = view["drawingHeights"]
    assert before > after > 0
    assert min(view["spare"]) > 0
