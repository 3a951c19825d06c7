"""The one exception that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class UserError(Exception):
    """Something the user can fix. The message is one line that names the cause and the fix."""


@contextmanager
def located(where: str) -> Iterator[None]:
    """Start the message of any UserError that is raised inside with `where`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def refuse_lfs_pointer(path: Path) -> None:
    """A repository cloned without Git LFS holds a short text in place of each large file."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UserError(
                f"{path.name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its "
                "repository, or download the file."
            )
