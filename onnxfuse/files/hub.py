"""Recognises the Hugging Face cache, whose snapshots hold only links to blobs."""

from __future__ import annotations

import re
from pathlib import Path

from onnxfuse.files.links import real_path

_REPOSITORY = re.compile(r"(models|datasets|spaces)--.+")
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def leads_to_blob(link: Path) -> bool:
    """Whether `link` leads to CACHE/models--NAME/blobs/HASH or CACHE/blobs/XX/HASH.

    Other programs have `blobs` folders too. So the link must lie in a snapshot that the store
    serves, or the file must be named by its hash and lie in a cache with snapshots.
    """
    blob = real_path(link)
    if len(blob.parents) < 3:
        return False
    store, above, cache = blob.parents[:3]
    own = repository_of(real_path(link.parent))
    has_hash = _HASH.fullmatch(blob.name) is not None
    if store.name == "blobs" and _REPOSITORY.fullmatch(above.name):
        return above == own or (has_hash and (above / "snapshots").is_dir())
    if above.name == "blobs":
        is_served = own is not None and own.parent == cache
        return is_served or (has_hash and any(cache.glob("models--*/snapshots")))
    return False


def repository_of(folder: Path) -> Path | None:
    """CACHE/models--NAME, if the real path `folder` lies in one of its snapshots."""
    holders = (each.parent for each in folder.parents if each.name == "snapshots")
    return next((each for each in holders if _REPOSITORY.fullmatch(each.name)), None)
