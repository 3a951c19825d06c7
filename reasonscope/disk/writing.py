"""The one way to write a file: whole or not at all, and never over someone else's."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from reasonscope.errors import UserError

Test = Callable[[Path], bool]


def sync(path: Path) -> None:
    """Waits until the file is on the disk, so that a power cut after a rename cannot empty it."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Gives a draft to write, which takes the place of `path` if the block ends without an error.

    A link is written through, and permissions are kept. The draft lies in `scratch`, which must be
    on the same disk, or else beside the file.
    """
    target = Path(os.path.realpath(path))
    with TemporaryDirectory(prefix=".draft-", dir=scratch or target.parent) as folder:
        yield (draft := Path(folder, target.name))
        sync(draft)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


@contextmanager
def output(path: Path, replaceable: Test | None = None, force: bool = False) -> Iterator[Path]:
    """`replacing` for a path that the user named, with one clear line for whatever goes wrong.

    A file that is there already must be empty or pass `replaceable`, the test for the command's own
    earlier output, unless `force` is given. A command without such a test never replaces a file.
    """
    try:
        if path.exists():
            _check_replaceable(path, replaceable, force)
        with replacing(path) as draft:
            yield draft
    except OSError as error:
        cause = error.strerror or error
        raise UserError(f"Cannot write {path} ({cause}); choose another place.") from None


def _check_replaceable(path: Path, replaceable: Test | None, force: bool) -> None:
    if replaceable is None:
        raise UserError(f"{path} exists. Choose another name.")
    # A rename would go through where a write would not.
    if not (path.is_file() and os.access(path, os.W_OK)):
        raise UserError(f"{path} is read-only or is not a plain file. Choose another name.")
    if not (force or path.stat().st_size == 0 or replaceable(path)):
        raise UserError(
            f"{path} exists, and this command did not write it. Choose another name, or add "
            "--force to replace it."
        )
