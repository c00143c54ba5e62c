"""Runs of bytes in files that are read on demand."""

from __future__ import annotations

import io
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from onnxfuse.errors import InputError

_CHUNK_BYTES = 1 << 20


class InputFile:
    """A file of weights. One that is held open stays readable after it is replaced."""

    def __init__(self, path: Path, *, hold_open: bool = True) -> None:
        self.path = path
        self._held: io.FileIO | None = None
        self._position_lock = threading.Lock()
        file = io.FileIO(path)
        status = os.fstat(file.fileno())
        self.size, self._modified = status.st_size, status.st_mtime_ns
        # Windows lets nobody replace, rename or remove a file that is open.
        if hold_open and sys.platform != "win32":
            self._held = file
            weakref.finalize(self, file.close)
        else:
            file.close()

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """Spares many small reads the cost of opening the file."""
        if self._held:
            yield
            return
        with io.FileIO(self.path) as self._held:
            try:
                yield
            finally:
                self._held = None

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            opened = nullcontext(self._held) if self._held else io.FileIO(self.path)
            with opened as file, self._position_lock:
                file.seek(offset)
                while buffer and (count := file.readinto(buffer)):
                    buffer = buffer[count:]
                modified = os.fstat(file.fileno()).st_mtime_ns
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from error
        if buffer or modified != self._modified:
            raise InputError(f"{self.path} was changed while it was in use")

    def read(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes: fewer at the end of the file."""
        buffer = bytearray(max(0, min(length, self.size - offset)))
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)


@dataclass(frozen=True)
class Span:
    """A run of bytes in a file."""

    file: InputFile
    offset: int
    length: int

    def read(self) -> bytes:
        return self.file.read(self.offset, self.length)

    def chunks(self) -> Iterator[memoryview]:
        """The bytes in order. Each chunk is overwritten by the next."""
        buffer = memoryview(bytearray(min(self.length, _CHUNK_BYTES)))
        for start in range(0, self.length, _CHUNK_BYTES):
            chunk = buffer[: self.length - start]
            self.file.read_into(chunk, self.offset + start)
            yield chunk
