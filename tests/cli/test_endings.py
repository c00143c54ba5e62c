"""Exit codes, standard error and report files, however a command ends."""

import json
from pathlib import Path

import pytest

from onnxfuse.errors import GateError, InputError, ParityError, UnverifiableError
from tests.render import records

REPORTS = ("r.json", "new folder/r.md", "r.HTML")
REPORT_FLAGS = " ".join(f"--report '{name}'" for name in REPORTS)


def raising(error):
    def pipeline(*_arguments):
        raise error

    return pipeline


def assert_reported(exit_code, words):
    assert json.loads(Path("r.json").read_text())["exit_code"] == exit_code
    for name in REPORTS:
        assert words in Path(name).read_text(encoding="utf-8")


@pytest.mark.parametrize("kind", [ParityError, InputError, UnverifiableError, GateError])
def test_a_failure_keeps_its_code_verdict_and_reports(cli, use_pipeline, kind):
    error = kind("the cause,\n  in two lines")
    error.report = records.report(exit_code=kind.exit_code, verdict="Nothing was written")
    use_pipeline(raising(error))

    result = cli(f"optimize in.onnx out.onnx {REPORT_FLAGS}")

    assert result.exit_code == kind.exit_code
    assert result.stderr == "onnxfuse: the cause, in two lines\n"
    assert result.stdout.endswith("\nNothing was written\n")
    assert_reported(kind.exit_code, "Nothing was written")


@pytest.mark.parametrize(
    ("error", "exit_code", "words"),
    [
        (ZeroDivisionError("a bug"), 70, "internal error, ZeroDivisionError"),
        (MemoryError(), 70, "out of memory"),
        (KeyboardInterrupt(), 130, "stopped by SIGINT"),
        (InputError("no record"), 2, "no record"),
    ],
)
def test_an_ending_with_no_record_is_one_line(cli, use_pipeline, error, exit_code, words):
    use_pipeline(raising(error))
    result = cli(f"optimize in.onnx out.onnx {REPORT_FLAGS}")
    assert (result.exit_code, result.stdout) == (exit_code, "")
    (line,) = result.stderr.splitlines()
    assert words in line
    assert_reported(exit_code, words)


def test_a_traceback_can_be_asked_for(cli, use_pipeline, monkeypatch):
    monkeypatch.setenv("ONNXFUSE_TRACEBACK", "1")
    use_pipeline(raising(ZeroDivisionError()))
    assert "Traceback" in cli("optimize in.onnx out.onnx").stderr


@pytest.mark.parametrize("line", ["optimize in.onnx o.onnx --dim x", "verify --what", "bench"])
def test_bad_usage_replaces_an_earlier_report(cli, line):
    Path("r.json").write_text('{"exit_code": 0}')
    assert cli(f"{line} {REPORT_FLAGS}").exit_code == 2
    assert_reported(2, line.split()[0])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("in.onnx out.onnx --report r.txt", ".json, .md or .html"),
        ("in.onnx out.onnx --report in.onnx/r.json", "cannot be written"),
        ("in.onnx out.onnx --report folder.json", "is a folder"),
        ("in.onnx out.onnx --report link.json", "would overwrite in.onnx"),
        ("in.onnx out.json --report ./out.json", "would overwrite out.json"),
        ("in.onnx out.onnx --report link.json --dim x", "NAME=N"),
        ("--what --else in.onnx out.onnx --report link.json", "--what"),
    ],
)
def test_a_bad_report_path_is_refused_before_any_work(cli, use_pipeline, arguments, words):
    use_pipeline(raising(AssertionError("work began")))
    Path("folder.json").mkdir()
    Path("link.json").symlink_to("in.onnx")
    model = Path("in.onnx").read_bytes()

    result = cli(f"optimize {arguments}")

    assert result.exit_code == 2
    assert words in result.stderr
    assert Path("in.onnx").read_bytes() == model


def test_one_report_that_fails_late_does_not_cost_the_others(cli, use_pipeline):
    use_pipeline(lambda *_: Path("late.md").mkdir() or records.report())
    result = cli("optimize in.onnx out.onnx --report late.md --report r.json")
    assert result.exit_code == 2
    assert "late.md cannot be written" in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["in.onnx", "late.md", "r.json"]


def test_quiet_prints_only_errors(cli, use_pipeline):
    error = ParityError("differs")
    error.report = records.failed_report()
    use_pipeline(raising(error))
    assert cli("optimize in.onnx out.onnx --quiet").output == "onnxfuse: differs\n"
    use_pipeline(lambda *_: records.report())
    assert cli("optimize in.onnx out.onnx --quiet").output == ""
