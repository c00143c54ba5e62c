import pytest

from onnxfuse import InputError, optimize
from onnxfuse.patterns import load_extensions
from tests.patterns.models import scaled_tanh

GOOD = """\
# Größe
[[pattern]]
name = "squash"
ops = [
    "Mul",
    "Tanh",
    "Sub",
]
replacement = "Squash"

[[op]]
id = "my::Op"
inputs = ["float[n,4]"]
outputs = ["float[n,8]"]

[[pattern]]
name = "wave"
ops = ["Sin", "Cos"]
replacement = "Wave"
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my patterns.toml"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_declares_chains_and_ops(path, encoding, newline):
    path.write_text(GOOD, encoding=encoding, newline=newline)
    assert list(load_extensions([path]).shape_functions) == ["my::Op"]
    report = optimize(scaled_tanh(), patterns=[str(path)], verify=False).report
    assert report.fusions == {"squash": 1}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ('"Tanh"', '"tanh"', 6, "no op type 'tanh'; did you mean 'Tanh'?"),
        ('replacement = "Wave"', 'replacment = "Wave"', 19, "did you mean 'replacement'?"),
        ('replacement = "Wave"', "", 16, "lacks 'replacement'"),
        ('["Sin", "Cos"]', '"Sin, Cos"', 18, "'ops' must be a list of strings"),
        ('"wave"', "7", 17, "'name' must be a string"),
        ('"wave"', '"squash"', 17, "two patterns have the name 'squash'"),
        ('"wave"', '"gelu"', 17, "built-in rule"),
        ('"Wave"', '"com.microsoft::Wave"', 19, "fixed meanings"),
        ('"Wave"', "Wave", 19, "not valid TOML"),
        ('"Wave"', '["Wave"', 19, "not valid TOML"),
        ("[[op]]", "[[ops]]", 11, "did you mean 'op'?"),
        ("[[op]]", "[op]", 11, "two brackets"),
        ("float[n,8]", "real[n,8]", 14, "no element type 'real'"),
    ],
)
def test_a_fault_gets_its_line_and_its_cause(path, newline, old, new, line, cause):
    path.write_text(GOOD.replace(old, new), encoding="utf-8-sig", newline=newline)
    with pytest.raises(InputError, match=rf"my patterns\.toml.*line {line}\b") as caught:
        load_extensions([path])
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read the patterns file"),
        (b"# nothing\n", r"has no \[\[pattern\]\]"),
        (GOOD.encode("utf-16"), "line 1: this is not UTF-8"),
    ],
)
def test_a_file_that_holds_no_patterns_is_refused(path, content, cause):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        load_extensions([path])
