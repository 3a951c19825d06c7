"""A study that is being put together, with the files that it names."""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from reasonscope.errors import UserError
from reasonscope.study import Study
from reasonscope.study.files import LEAN, validate

INPUTS = "inputs"
_HEADING = """\
# A Reasonscope study, written by its dashboard. To compute or resume it: reasonscope run THIS_FILE
# Delete the sections [features] and [circuits] to also see what the vector changes inside.

"""


class Draft:
    """A valid study. A `file` among its keys is a path, whose file is copied in beside the study.

    Keys that are None are left out.
    """

    def __init__(self, keys: Mapping[str, Any]) -> None:
        self.inputs: list[Path] = []
        portable = self._portable({**keys, **LEAN})
        validate(Study, portable, "This study")
        self.text = _HEADING + tomli_w.dumps(portable)
        # An upload's path holds the hash of its content.
        self.id = hashlib.sha256(repr((self.text, self.inputs)).encode()).hexdigest()

    def _portable(self, value: Any) -> Any:
        if isinstance(value, Path):
            self.inputs += [value] * (value not in self.inputs)
            return f"{INPUTS}/{value.name}"
        if isinstance(value, Mapping):
            return {key: self._portable(each) for key, each in value.items() if each is not None}
        return value

    def write(self, folder: Path, name: str) -> Path:
        """Writes NAME.toml and its inputs into a folder, and returns the study file."""
        study = folder / f"{name}.toml"
        try:
            (folder / INPUTS).mkdir(parents=True)
            for path in self.inputs:
                shutil.copyfile(path, folder / INPUTS / path.name)
            study.write_text(self.text, "utf-8")
        except OSError as error:
            raise UserError(f"Cannot write the study: {error.strerror}.") from None
        return study


def listed(text: str) -> list[str]:
    """Returns the items of a list that someone typed with commas."""
    return [item.strip() for item in text.split(",") if item.strip()]


def numbers(text: str, label: str, kind: type[float], most: int) -> Sequence[float] | None:
    """Returns the numbers that someone typed into the box `label`, or None if there are none."""
    try:
        found = [kind(item) for item in text.replace("−", "-").replace(",", " ").split()]
    except ValueError:
        example = "whole numbers, such as 8, 12" if kind is int else "numbers, such as -0.2, 0.2"
        raise UserError(f"“{label}” takes {example}.") from None
    if len(found) > most:
        raise UserError(f"“{label}” takes at most {most} numbers.")
    return found or None
