"""The user's cache folder, and key-value caches in it that hold JSON and never unpickle."""

import json
import os
from pathlib import Path
from typing import Any

import diskcache
import platformdirs
from diskcache.core import MODE_RAW

from reasonscope.errors import UserError


def cache_folder(name: str) -> Path:
    """A folder under REASONSCOPE_CACHE, or under the platform's own cache folder."""
    root = os.environ.get("REASONSCOPE_CACHE") or platformdirs.user_cache_dir("reasonscope")
    folder = Path(root) / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create {folder} ({error.strerror}): point REASONSCOPE_CACHE elsewhere."
        ) from error
    return folder


class _JsonOnly(diskcache.Disk):
    """diskcache unpickles whatever it finds (CVE-2025-69872), and its JSONDisk does too."""

    def put(self, key: Any) -> tuple[str, bool]:
        return json.dumps(key, sort_keys=True), True

    def get(self, key: Any, raw: bool) -> Any:
        return json.loads(key)

    def store(self, value: Any, read: bool, key: Any = None) -> tuple[int, int, None, str]:
        return 0, MODE_RAW, None, json.dumps(value)

    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> Any:
        if mode != MODE_RAW:
            raise OSError("not one of our entries")  # diskcache counts this as a miss
        return json.loads(value)

    def remove(self, file_path: str) -> None:
        """We write no files, so a path in an entry is not ours to delete."""


def open_cache(name: str) -> diskcache.Cache:
    """Keys and values are anything that JSON can hold. Safe across threads and processes."""
    # Nothing is evicted: an entry may be a reply that was paid for.
    return diskcache.Cache(cache_folder(name), disk=_JsonOnly, eviction_policy="none")
