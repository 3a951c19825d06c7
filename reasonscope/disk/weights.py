"""Which weights a model folder holds, by their content."""

import hashlib
import sqlite3
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from reasonscope.disk.cache import open_cache
from reasonscope.errors import UserError
from reasonscope.store import Results

# Some disks keep times this coarsely, so a file as young could change again under the same time.
SETTLED_SECONDS = 2
_SLOW_BYTES = 2 * 10**9
_READERS = 8
_LISTS = ("config.json", "*.safetensors.index.json")  # they name the files of weights
_SETTINGS = (
    *("generation_config.json", "*token*.json", "*.model", "vocab.*", "merges.txt", "tekken.json"),
    *("chat_template.*", "adapter_config.json", "adapter_model.safetensors"),
)
# The cache only saves time, so one that is read-only, full or damaged stops nothing.
_NO_CACHE = (UserError, OSError, sqlite3.Error)

_known: dict[str, list[object]] = {}  # by path: a file's state, then its hash


def file_hash(path: Path) -> str:
    """As `sha256sum` gives it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def identify(folder: Path, say: Callable[[str], object] = lambda _: None) -> str:
    """A hash of the folder's weights, config and tokenizer. `say` is told of a long wait.

    A file is read again only if its size, inode or times have changed. Those include the time of
    its last change of any kind, which, unlike the time of modification, no program can set back.
    """
    try:
        files = [file.resolve() for file in _model_files(folder)]
        hashes = {file: _recall(file) for file in files}
        if unread := [file for file, known in hashes.items() if known is None]:
            if (size := sum(file.stat().st_size for file in unread)) > _SLOW_BYTES:
                say(f"Reading {size / 1e9:.0f} GB in {folder}, once, to identify the weights.")
            with ThreadPoolExecutor(_READERS) as pool:
                hashes.update(zip(unread, pool.map(_read, unread), strict=True))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
    return hashlib.sha256(repr([hashes[file] for file in files]).encode()).hexdigest()[:32]


def identify_all(
    checkpoints: Iterable[tuple[str, str | None]], say: Callable[[str], object] = lambda _: None
) -> str | None:
    """The hash of each folder, or the revision of each hub id. An adapter comes before its base."""
    found = (identify(Path(n), say) if Path(n).is_dir() else rev for n, rev in checkpoints)
    return "+".join(filter(None, found)) or None


def recorded(results: Results) -> str | None:
    """What identified the weights of the run's own model. A file of format 1 does not say."""
    return results.value("SELECT weights FROM models WHERE model = ?", [results.run["model"]])


def check_run(results: Results, say: Callable[[str], object]) -> None:
    """Raises UserError if the run's model is a folder whose files have changed since the run."""
    model = results.run["model"]
    if not (model and Path(model).is_dir()):
        return
    if (made := recorded(results)) is None:
        say(f"This run does not record its weights. If {model} has changed since, run it again.")
    elif made.partition("+")[0] != identify(Path(model), say):
        raise UserError(
            f"The files in {model} have changed since this run, so its vectors are of other "
            f"weights. Put those back, or compute it again with: {results.run['command']}"
        )


def _model_files(folder: Path) -> list[Path]:
    """Not a trainer's logs or an exported vector, which may lie beside them."""
    lists = [file for pattern in _LISTS for file in folder.glob(pattern)]
    named = b"model.safetensors " + b" ".join(file.read_bytes() for file in lists)
    weights = [file for file in folder.glob("*.safetensors") if file.name.encode() in named]
    settings = [file for pattern in _SETTINGS for file in folder.glob(pattern)]
    return sorted(file for file in {*lists, *weights, *settings} if file.is_file())


def _state(file: Path) -> list[object]:
    stat = file.stat()
    return [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _recall(file: Path) -> object:
    if str(file) not in _known:
        _known[str(file)] = []
        with suppress(*_NO_CACHE), open_cache("weights") as cache:
            _known[str(file)] = cache.get(str(file), [])
    entry = _known[str(file)]
    return entry[-1] if entry[:-1] == _state(file) else None


def _read(file: Path) -> str:
    state = _state(file)  # before reading, so that a change meanwhile leaves the entry unmatched
    settled = time.time() - file.stat().st_ctime >= SETTLED_SECONDS
    found = file_hash(file)
    if settled:
        _known[str(file)] = entry = [*state, found]
        with suppress(*_NO_CACHE), open_cache("weights") as cache:
            cache[str(file)] = entry
    return found
