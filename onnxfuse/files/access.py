"""Who may read a source, so that nothing made from it is open to more people."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onnxfuse.files.links import is_link, real_path

_READ, _ENTER = 0o044, 0o011
_OWNER_AND_SPECIAL = 0o7700


@dataclass(frozen=True)
class Access:
    """The most that anyone but the owner may do. The default sets no limit."""

    bits: int = 0o077
    group: int | None = None  # whom the group's bits are for, if they matter
    owners: frozenset[int] = frozenset()

    @classmethod
    def of(cls, paths: Iterable[Path]) -> Access:
        """That of files or folders, and of the folders that a link to one leads into."""
        access = cls()
        for path in paths:
            access &= cls._own(path, as_gate=False)
            if is_link(path):
                access &= cls.through(real_path(path).parent, below=real_path(path.parent))
        return access

    @classmethod
    def through(cls, folder: Path, *, below: Path | None = None) -> Access:
        """For what lies in `folder`. With `below`, its parents count unless they hold that too."""
        gates = [folder] if below is None else {folder, *folder.parents} - {below, *below.parents}
        access = cls()
        for gate in gates:
            access &= cls._own(gate, as_gate=True)
        return access

    @classmethod
    def _own(cls, path: Path, *, as_gate: bool) -> Access:
        try:
            status = path.stat()
        except (OSError, ValueError):
            return cls()
        bits = status.st_mode & 0o077
        if as_gate:
            bits = (bits & _ENTER) * 7
        elif not stat.S_ISDIR(status.st_mode):
            bits = bits & ~_ENTER | (bits & _READ) >> 2  # Who may read it may enter its folder.
        # With an access list, the group's bits are a ceiling for others, and no right of its own.
        bits = _without_group(bits) if _has_access_list(path) else bits
        owners = frozenset(() if as_gate else [status.st_uid])
        return cls(bits, status.st_gid if _depends_on_group(bits) else None, owners)

    def __and__(self, other: Access) -> Access:
        groups = {self.group, other.group} - {None}
        bits = self.bits & other.bits
        if len(groups) > 1:
            bits, groups = _without_group(bits), set()
        return Access(bits, next(iter(groups), None), self.owners | other.owners)

    def restrict(self, path: Path, mode: int | None = None) -> None:
        """Gives `path` as much of `mode`, by default its own, as is allowed."""
        if sys.platform == "win32":
            return
        status = path.stat()
        mode = stat.S_IMODE(status.st_mode if mode is None else mode)
        mode &= self.bits | _OWNER_AND_SPECIAL
        if self.group not in (None, status.st_gid) and _depends_on_group(mode):
            try:
                os.chown(path, -1, self.group or 0)
            except OSError:
                mode = _without_group(mode)
        with suppress(OSError):  # FAT and some network drives keep no permissions.
            path.chmod(mode)
            # Or root, as in a container, would lock a user out of what is made of their own files.
            if os.geteuid() == 0 and len(self.owners) == 1 and not mode & stat.S_IROTH:
                os.chown(path, min(self.owners), -1)

    def make_folder(self, path: Path) -> None:
        with suppress(FileExistsError):  # Another run was quicker.
            path.mkdir(0o777 if sys.platform == "win32" else self.bits | 0o700)
            self.restrict(path)

    def settle(self, file: Path, *, replacing: Path, executable: int = 0) -> None:
        """Gets `file` ready to be renamed into place: on the disk, and with its permissions.

        Those of a file that it replaces are kept, as far as they are allowed.
        """
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
        replaces = not is_link(replacing) and replacing.is_file()
        mode = (replacing if replaces else file).stat().st_mode & 0o777
        access = self & Access.of([replacing]) if replaces else self
        access.restrict(file, mode | executable & (mode & 0o444) >> 2)


def _depends_on_group(mode: int) -> bool:
    return bool((mode >> 3 ^ mode) & 0o005)


def _without_group(mode: int) -> int:
    """What is left if the group is not the one that was meant."""
    return mode & _OWNER_AND_SPECIAL | (mode >> 3 & mode & 0o007) * 0o011


def _has_access_list(path: Path) -> bool:
    if sys.platform == "linux":
        with suppress(OSError):
            return "system.posix_acl_access" in os.listxattr(path)
    return False
