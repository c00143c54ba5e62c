"""Lends one test's child process to the next, since starting it takes longer than most tests."""

import os
import sys
from collections import namedtuple

from onnxfuse.run.process import ChildProcess

_MOST_IDLE = 6
_Origin = namedtuple("_Origin", "python variables paths")


class Children:
    """Takes the place of `ChildProcess`. A child that crashed or ran out of time is not kept."""

    def __init__(self):
        self._idle = []

    def __call__(self, python=None):
        variables = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
        origin = _Origin(python, variables, list(sys.path))
        for index, (its_origin, child) in enumerate(self._idle):
            if its_origin == origin and child.alive:
                del self._idle[index]
                return _Loan(child, origin, self)
        return _Loan(ChildProcess(python), origin, self)

    def take_back(self, origin, child):
        self._idle.append((origin, child))
        if len(self._idle) > _MOST_IDLE:
            self._idle.pop(0)[1].close()

    def close(self):
        while self._idle:
            self._idle.pop()[1].close()


class _Loan:
    def __init__(self, child, origin, lender):
        self._child, self._origin, self._lender = child, origin, lender
        self._slots, self._is_clean = set(), True

    @property
    def alive(self):
        return self._child is not None and self._child.alive

    @property
    def runtime(self):
        return self._child.runtime

    @runtime.setter
    def runtime(self, name):
        self._child.runtime = name

    def call(self, stage, timeout, method, *arguments):
        if method == "load":
            slot, model, settings = arguments
            self._slots.add(slot)
            if self._origin.python is None:  # Beside another worker, more threads only spin.
                arguments = slot, model, settings | {"threads": settings["threads"] or 1}
        elif method == "try_library":
            self._is_clean = False  # A library stays in the process.
        return self._child.call(stage, timeout, method, *arguments)

    def close(self):
        child, self._child = self._child, None
        if child is None:
            return
        unloads = (child.call("load", 60, "unload", slot) for slot in self._slots)
        if self._is_clean and child.alive and not any(unloads):
            self._lender.take_back(self._origin, child)
        else:
            child.close()
