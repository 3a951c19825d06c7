"""Whose a run's folder is. A run replaces only what its own study wrote there."""

import os
import re
import shlex
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from reasonscope import store
from reasonscope.disk.weights import file_hash
from reasonscope.errors import UserError
from reasonscope.store.activity import PAGE, PARTS
from reasonscope.study.files import PRESETS

SCRATCH, LOCK, RECORD = "tmp", "lock", "reasonscope.json"
KEY = "[0-9a-f]{32}"
_DRAFT = rf"{KEY}|\d+|spill|\.draft-\w+|results\.duckdb(\.wal|\.tmp)?"
_OF_THE_SYSTEM = r"\.DS_Store|\._.+|\.nfs\w+|\.fuse_hidden\w+"  # as after a kill on a network disk


class Owner(BaseModel):
    """A study file, or a preset."""

    name: str  # the file's whole path, or the preset's name
    relative: str  # the same, from the run's folder
    content: str | None = None  # a hash

    @classmethod
    def of(cls, source: str, folder: Path) -> Self:
        path = Path(source)
        if source in PRESETS and not path.is_file():
            return cls(name=source, relative=source)
        return cls(
            name=str(path.resolve()),
            relative=os.path.relpath(path.resolve(), folder.resolve()),
            content=file_hash(path) if path.is_file() else None,
        )

    def became(self, other: "Owner") -> bool:
        """The study may have been edited, or moved with the folder, or renamed."""
        renamed = self.content and self.content == other.content and not Path(self.name).exists()
        return bool(self.name == other.name or self.relative == other.relative or renamed)


class MadeWith(BaseModel):
    """What a results file owes to anything but its study's settings."""

    roots: frozenset[tuple[str, str]]  # where its parts' code begins
    code: str  # their fingerprint
    weights: dict[str, str | None]  # by model
    precision: str


class Record(BaseModel):
    """It lies among the parts, so a results file that is copied or left alone has none."""

    owner: Owner | None = None
    results: list[str] = []  # hashes of the published file and, for a kill, of the one before
    made_with: MadeWith | None = None


@dataclass(frozen=True)
class Claim:
    """The record with which a run begins."""

    record: Record
    irreplaceable: str | None  # why the parts cannot give the results file back


def claim(folder: Path, source: str | None, force: bool = False) -> Claim:
    """Changes nothing. Raises UserError unless the study in `source` may write to the folder.

    `force` takes over another study's folder, or a results file that was not made there. A study
    that comes from no file has no `source`, and may use any run's folder.
    """
    try:
        _check_layout(folder)
        results = folder / store.FILE
        # The file before the record, as a run at work writes them the other way round.
        held = [file_hash(results)] if results.exists() else []
        record = _read_record(folder)
        irreplaceable = None
        if record is None:
            _check_parts(folder)
            record = _record_of_older(folder, source) if held else Record()
            irreplaceable = "An earlier version of Reasonscope made these results" if held else None
        owner = Owner.of(source, folder) if source else record.owner
        other = record.owner if owner and record.owner and not record.owner.became(owner) else None
        if other and (held or any(folder.glob(f"{PARTS}/*/*/part.json"))):
            if not force:
                raise UserError(
                    f"{folder} holds the run of {other.name}, not of {source}. Give another "
                    "--out; or, if that study has become this one, use `run --force`."
                )
            irreplaceable = f"These results are of {other.name}"
        if held and held[0] not in record.results:
            # In our own folder, a file that does not open is our own, damaged.
            if not force and (not record.results or _opens(results)):
                raise UserError(
                    f"{results} was not made from the work in this folder, so a run could not "
                    "give it back. Give another --out; or use `run --force`, which keeps a copy."
                )
            irreplaceable = "The results file is damaged, or was not made here"
    except OSError as error:
        raise UserError(f"Cannot use {folder}: {error.strerror}. Give another --out.") from None
    return Claim(Record(owner=owner, results=held, made_with=record.made_with), irreplaceable)


def take_from_page(folder: Path, source: str | None) -> None:
    """Once a study from elsewhere runs in the folder, the dashboard's visitors cannot delete it."""
    if not source or Path(source).resolve().parent != folder.resolve():
        shutil.rmtree(folder / PAGE, ignore_errors=True)


def _check_layout(folder: Path) -> None:
    if folder.suffix == ".duckdb":
        bare = folder.parent if folder.name == store.FILE else folder.with_suffix("")
        raise UserError(f"--out names a folder, which will hold {store.FILE}. Try --out {bare}")
    for path in (folder, folder / store.FILES, folder / PARTS, folder / PARTS / SCRATCH):
        if path.exists() and not path.is_dir():
            raise UserError(f"{path} is a file, where a run needs a folder. Give another --out.")
    for path in (folder / PARTS / SCRATCH).glob("*"):  # every run empties it
        if not re.fullmatch(f"{_DRAFT}|{_OF_THE_SYSTEM}", path.name):
            raise _not_ours(path)


def _check_parts(folder: Path) -> None:
    for path in (folder / PARTS).glob("[!.]*"):
        if path.name not in (SCRATCH, LOCK, RECORD):
            for each in path.glob("[!.]*") if path.is_dir() else [path]:
                if not re.fullmatch(KEY, each.name):
                    raise _not_ours(each)


def _not_ours(path: Path) -> UserError:
    return UserError(f"Reasonscope did not write {path}. Move it, or give another --out.")


def _read_record(folder: Path) -> Record | None:
    with suppress(FileNotFoundError, ValidationError):
        return Record.model_validate_json((folder / PARTS / RECORD).read_bytes())
    return None


def _opens(results: Path) -> bool:
    try:
        store.Results(results).close()
    except store.UnavailableError:
        raise
    except UserError:
        return False
    return True


def _record_of_older(folder: Path, source: str | None) -> Record:
    """Format 1 came with no record, but its results name their study and count their parts."""
    if not _opens(folder / store.FILE):
        return Record()
    with store.Results(folder) as results:
        stages = results.rows("SELECT stage, parts FROM stages")
        command, name = results.run["command"], results.run["name"]
    parts = [path.parts[-3] for path in folder.glob(f"{PARTS}/*/*/part.json")]
    if any(parts.count(stage["stage"]) < stage["parts"] for stage in stages):
        return Record()
    owner = None
    with suppress(ValueError, IndexError):
        typed = shlex.split(command)[2]
        # The path is as it was typed, perhaps in another working folder.
        if Path(typed).is_file() or name != Path(source or "").name.removesuffix(".toml"):
            owner = Owner.of(typed, folder)
    return Record(owner=owner, results=[file_hash(folder / store.FILE)])
