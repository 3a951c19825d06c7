"""The one exception that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something the user can fix. The message is one line that names the cause and the fix."""


@contextmanager
def located(where: str) -> Iterator[None]:
    """Start the message of any UserError that is raised inside with `where`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
