"""`--strict-skips`: a skipped test fails, unless it is listed here with its reason."""

import sys

import pytest

# Each entry is how a test's id starts, and the reason that the test gives for its skip.
ALLOWED = [
    # The run under wine covers these two.
    ("tests/files/test_jobs.py", "only Windows locks a file that is open"),
    ("tests/files/test_jobs.py", "elsewhere a mode is not inherited"),
    # A run is either root's or not, so it has one of these two.
    ("tests/files/test_paths.py", "the mode would not stop a write"),
    ("tests/files/test_permissions.py", "only root may give a file away"),
    # onnxruntime 1.16, on one model.
    ("tests/runtimes/test_old_kernels.py", "This release cannot load the original."),
]
ALLOWED_ON_WINDOWS = [
    # Wine makes no links, and Windows has no modes. The run on Linux covers these.
    ("tests/files/", "it needs symbolic links, modes or signals"),
    ("tests/files/test_paths.py", "the mode would not stop a write"),
    ("tests/files/test_permissions.py", "only root may give a file away"),
]


class StrictSkips:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        return _judged((yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self):
        return _judged((yield))


def _judged(report):
    if not report.skipped:
        return report
    reason = vars(report).pop("wasxfail", None)
    reason = report.longrepr[2].removeprefix("Skipped: ") if reason is None else reason
    allowed = ALLOWED_ON_WINDOWS if sys.platform == "win32" else ALLOWED
    if not any(report.nodeid.startswith(start) and reason == why for start, why in allowed):
        report.outcome = "failed"
        report.longrepr = f"This skip is not listed in tests/support/skips.py: {reason}"
    return report
