"""Reading a study from a file or a preset, with one clear line for each mistake."""

import difflib
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from reasonscope.disk import writing
from reasonscope.errors import UserError
from reasonscope.study import Study
from reasonscope.study.base import BACKSLASHES

S = TypeVar("S", bound=BaseModel)

PRESETS = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("presets/*.toml"))}

STARTER = Path(__file__).with_name("starter.toml")

# A verdict needs none of these, so they are computed only on request.
LEAN = {
    "samples": 0,
    "features": {"enabled": False},
    "circuits": {"patch_items": 0, "span_items": 0},
}

# By pydantic's type of error, where its own message speaks of Python.
_IN_TOML = {
    "tuple_type": "give a list, in square brackets",
    "string_type": "give text, in quotes",
    **dict.fromkeys(["model_type", "dict_type"], "this should be a [section] of its own"),
}
# Where it would quote a regular expression.
_NAME_FORM = "a name may hold only letters, digits, _, . and -"
_FORMS = {
    "device": 'give "auto", "cpu", "mps", "cuda" or "cuda:N"',
    "base_url": "give an http:// or https:// address with no user name or query",
}


def write_study(name: str, preset: str | None = None) -> Path:
    if preset is not None and preset not in PRESETS:
        raise UserError(f"There is no preset {preset}. Choose from: {', '.join(PRESETS)}.")
    path = Path(name.removesuffix(".toml") + ".toml")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing.output(path) as draft:
            draft.write_bytes((PRESETS[preset] if preset else STARTER).read_bytes())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another name.") from None
    return path


def load_study(source: str | Path, limit: int | None = None, **overrides: Any) -> Study:
    """Read a TOML file or a preset, whose keys give way to `limit` and the `overrides`.

    A file's paths start at its own folder, and a preset's at the working folder.
    """
    path = Path(source)
    folder = path.parent
    if not path.is_file():
        if str(source) not in PRESETS:
            if Path(f"{source}.toml").is_file():
                raise UserError(f"There is no study file {source}. Did you mean {source}.toml?")
            raise UserError(
                f"There is no study file {source}. Give a .toml file (reasonscope init writes "
                f"one) or a preset: {', '.join(PRESETS)}."
            )
        path = PRESETS[str(source)]
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {source}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        fix = f" {BACKSLASHES}." if str(error).startswith(("Unescaped", "Invalid hex")) else ""
        raise UserError(f"{source} is not valid TOML: {error}.{fix}") from None
    if limit is not None:
        settings["limit"] = limit
    return validate(Study, settings | overrides, str(source), folder)


def validate(section: type[S], keys: dict[str, Any], where: str, folder: Path = Path()) -> S:
    """The section that these keys describe. A mistake is one line, which begins with `where`."""
    try:
        return section.model_validate(keys, context={"folder": folder})
    except ValidationError as error:
        raise UserError(f"{where}: {_explain(error, section, keys)}") from None


def _explain(error: ValidationError, root: type[BaseModel], settings: dict[str, Any]) -> str:
    # A mistyped key also leaves the right one missing, so it is the mistake to report.
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    location = list(_written(first["loc"], settings))
    where = ".".join(map(str, location))
    if first["type"] == "extra_forbidden":
        *section, key = location
        keys = _keys(root, section)
        if section and key in Study.model_fields and f"{key}s" not in keys:
            return f"{where} is not a setting. Move {key} above the first [section]."
        nearest = difflib.get_close_matches(str(key), keys, n=1)
        fix = f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(keys)}."
        return f"{where} is not a setting. {fix}"
    if first["type"] == "missing":
        return f"{where}.{first['loc'][-1]} is missing. Add it."
    message = _IN_TOML.get(first["type"], first["msg"].removeprefix("Value error, ").rstrip("."))
    if first["type"] == "string_pattern_mismatch":
        message = _FORMS.get(str(first["loc"][-1]), _NAME_FORM)
    return f"{where}: {message}." if where else f"{message}."


def _written(location: Sequence[str | int], settings: Any) -> Iterator[str | int]:
    """The parts of an error's location that are in the file, without pydantic's type names."""
    for part in location:
        with suppress(LookupError, TypeError):
            settings = settings[part]
            yield part


def _keys(section: type[BaseModel], location: Sequence[str | int]) -> list[str]:
    """The keys of the section at `location`, in which names and list indices are passed over."""
    for part in location:
        if field := section.model_fields.get(str(part)):
            section = next(_sections(field.annotation), section)
    return list(section.model_fields)


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    """The section classes that a field's type mentions."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)
