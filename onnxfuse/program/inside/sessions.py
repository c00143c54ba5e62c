"""Wraps onnxruntime's public methods, to record a model's calls or to put another in its place.

An order has, for each model: `path`, the file whose sessions are meant; `digests`, by their sizes,
of the bytes that mean it too; `swap`, a file to load in its place; `twin`, a file to compare each
call with; and `folder`, for the sample. `most_calls` bounds that sample, and may be 0.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import io
import runpy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .feeds import Bound, difference, kind_of, plain
from .sample import Sample, spread_rank

_MARK = "_onnxfuse"


class _Model:
    def __init__(self, entry: dict[str, Any], order: dict[str, Any], ort: Any) -> None:
        self.swap, self._entry, self._order = entry["swap"], entry, order
        self._sample = Sample(Path(entry["folder"]), order["most_calls"], order["most_bytes"])
        # These are taken before they are wrapped.
        self._class = ort.InferenceSession
        self._load, self._run = self._class.__init__, self._class.run
        self._send = runpy.run_path(order["child_script"])["send"] if order["most_calls"] else None

    def likeness(self, source: Any) -> int:
        """3 for its own path, 2 for a link to it, 1 for its content, and otherwise 0."""
        digests, own = self._entry["digests"], Path(self._entry["path"])
        with suppress(OSError, TypeError, ValueError):  # onnxruntime says what is wrong with it.
            if not isinstance(source, bytes):
                if (path := Path(source)).samefile(own):
                    return 3 if path.name == own.name and path.parent.samefile(own.parent) else 2
                # A copy is the same model, unless its weights lie in other files.
                if not self._entry["is_whole"] or str(path.stat().st_size) not in digests:
                    return 0
                source = path.read_bytes()
            wanted = digests.get(str(len(source)))
            return int(bool(wanted) and hashlib.sha256(source).hexdigest() == wanted)
        return 0

    def twin_of(self, session: Any) -> Any:
        if not self._entry["twin"]:
            return None
        twin = object.__new__(self._class)
        settings = session.get_session_options(), session.get_providers()
        self._load(twin, self._entry["twin"], *settings)
        return twin

    @contextmanager
    def calling(self, session: Any, twin: Any, outputs: Any, feed: Any) -> Iterator[None]:
        """The feed is copied first, since a call may write into its own inputs."""
        keep = None
        try:
            number = self._sample.count()
            self._sample.note_asked(outputs or (each.name for each in session.get_outputs()))
            keep = self._copied(session, twin, dict(feed), number) if self._send else None
        except Exception as error:  # Whatever goes wrong here, the program goes on.
            self._sample.lose(error)
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        try:
            self._sample.add_time(seconds)
            if keep:
                keep()
        except OSError as error:
            self._sample.lose(error.strerror)

    def _copied(
        self, session: Any, twin: Any, feed: dict[str, Any], number: int
    ) -> Callable[[], None] | None:
        if twin is None:
            rank, kind = spread_rank(number), kind_of(feed)
        else:
            names, own = [each.name for each in session.get_outputs()], plain(feed)
            results = (self._run(each, names, own) for each in (twin, session))
            rank, kind = -difference(*results), ""
        if not self._sample.wants(rank, kind):
            return None
        assert self._send
        self._send(plain(feed), data := io.BytesIO())
        return functools.partial(self._sample.keep, data.getvalue(), rank, number, kind)


def watch(ort: Any, order: dict[str, Any]) -> Callable[[], None]:
    """Gives the function that undoes it."""
    models = [_Model(entry, order, ort) for entry in order["models"]]
    earlier: list[tuple[Any, str, Any]] = []

    def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` gets the method, and its arguments in their order however they were given."""
        if (method := getattr(owner, name, None)) is None:
            return
        signature = inspect.signature(method)

        @functools.wraps(method)
        def wrapper(*args: Any, **keywords: Any) -> Any:
            given = signature.bind(*args, **keywords)
            return around(functools.partial(method, **given.kwargs), *given.args)

        earlier.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, wrapper)

    def load(method: Any, session: Any, source: Any, *rest: Any) -> None:
        likeness = [each.likeness(source) for each in models]
        model = models[likeness.index(max(likeness))] if any(likeness) else None
        method(session, (model and model.swap) or source, *rest)
        if model:
            setattr(session, _MARK, (model, model.twin_of(session)))

    def call(method: Any, session: Any, outputs: Any, feed: Any, *args: Any) -> Any:
        if not hasattr(session, _MARK):
            return method(session, *args)
        model, twin = getattr(session, _MARK)
        with model.calling(session, twin, outputs, feed):
            return method(session, *args)

    def run(method: Any, session: Any, *args: Any) -> Any:
        return call(method, session, *args[:2], *args)

    def run_bound(method: Any, session: Any, binding: Any, *rest: Any) -> Any:
        return call(method, session, *_bound_to(binding), binding, *rest)

    def bind(method: Any, binding: Any, name: str, *rest: Any) -> None:
        method(binding, name, *rest)
        _bound_to(binding)[1][name] = Bound(rest[0], *rest[2:5]) if rest[1:] else rest[0]

    def bind_output(method: Any, binding: Any, name: str, *rest: Any) -> None:
        method(binding, name, *rest)
        _bound_to(binding)[0].add(name)

    def clear(method: Any, binding: Any) -> None:
        method(binding)
        _bound_to(binding)[1].clear()

    wrap(ort.InferenceSession, "__init__", load)
    for name in ("run", "run_async", "run_with_ort_values"):
        wrap(ort.InferenceSession, name, run)
    wrap(ort.InferenceSession, "run_with_iobinding", run_bound)
    for name in ("bind_cpu_input", "bind_input", "bind_ortvalue_input"):
        wrap(ort.IOBinding, name, bind)
    for name in ("bind_output", "bind_ortvalue_output"):
        wrap(ort.IOBinding, name, bind_output)
    wrap(ort.IOBinding, "clear_binding_inputs", clear)

    def undo() -> None:
        for owner, name, method in earlier:
            delattr(owner, name) if method is None else setattr(owner, name, method)

    return undo


def _bound_to(binding: Any) -> tuple[set[str], dict[str, Any]]:
    """The names of its outputs, and its inputs."""
    bound: tuple[set[str], dict[str, Any]] = vars(binding).setdefault(_MARK, (set(), {}))
    return bound
