"""Files that visitors upload. Each is held under an id, so that a link can name it but no path."""

import hashlib
import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from filelock import FileLock

from reasonscope.disk import writing
from reasonscope.disk.cache import cache_folder
from reasonscope.errors import UserError

MAX_MB = 32  # of one file; .streamlit/config.toml gives Streamlit the same limit
KEPT_MB, KEPT_FILES = 512, 500  # in all; beyond either, those unused for longest are dropped
_ID = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class Upload:
    """A file that is held."""

    id: str
    path: Path

    @property
    def name(self) -> str:
        """The visitor's name for it, without any character that a path would read."""
        return self.path.name


def plain_name(text: str) -> str:
    """Returns a short name of letters, digits, _ and -, which is safe as a file's or a folder's."""
    composed = normalize("NFKC", text)  # a Mac splits é in two, and no task's name may hold ²
    return re.sub(r"[^\w-]+", "-", composed).strip("-")[:48].rstrip("-") or "unnamed"


def hold(file_name: str, content: bytes, suffixes: Collection[str]) -> Upload:
    """Keeps a file whose name ends in one of `suffixes`. The same file gets the same id."""
    given = Path(file_name.replace("\\", "/"))
    name = plain_name(given.stem) + given.suffix.lower()
    if given.suffix.lower() not in suffixes:
        raise UserError(f"Cannot read {name[:60]}: save it as one of {', '.join(suffixes)}.")
    if len(content) > MAX_MB * 2**20:
        raise UserError(f"{name} is over {MAX_MB} MB, the most that can be uploaded.")
    home = cache_folder("uploads")
    id = hashlib.sha256(f"{name}/".encode() + content).hexdigest()[:32]
    try:
        with FileLock(home / "lock"):
            if not find(id):
                _make_room(home, len(content))
                (home / id).mkdir(exist_ok=True)
                with writing.replacing(home / id / name) as draft:
                    draft.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot keep {name}: {error.strerror}.") from None
    return Upload(id, home / id / name)


def find(id: str) -> Upload | None:
    """Returns the upload with this id, or None if there never was one or it has been dropped."""
    folder = cache_folder("uploads") / id
    if not (_ID.fullmatch(id) and (path := next(folder.glob("[!.]*"), None))):
        return None
    with suppress(OSError):
        os.utime(folder)  # so that what is in use is dropped last
    return Upload(id, path)


def size_of(folder: Path) -> int:
    """Returns the bytes in a folder's files, which may come and go meanwhile."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def _make_room(home: Path, needed: int) -> None:
    held = [folder for folder in home.iterdir() if _ID.fullmatch(folder.name)]
    for count, folder in enumerate(sorted(held, key=os.path.getmtime, reverse=True), 2):
        needed += size_of(folder)
        if needed > KEPT_MB * 2**20 or count > KEPT_FILES:
            shutil.rmtree(folder)
