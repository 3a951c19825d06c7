"""What a dashboard's owner lets its visitors start, and where those studies are kept."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from reasonscope.processes import listening, uploads
from reasonscope.store.activity import PAGE

HOME = Path("runs")  # in the dashboard's working folder, where the command line puts runs too
MAX_STUDIES = 100
_VARIABLE = "REASONSCOPE_STUDY_POLICY"


@dataclass(frozen=True)
class Policy:
    """The dashboard's options for studies."""

    on: bool | None = None  # by default, only on loopback
    models: tuple[str, ...] = ()  # if there are any, only these may be chosen
    at_once: int = 1
    disk_gb: float = 5.0  # for all of the page's studies together

    @classmethod
    def given(cls) -> Self:
        """Returns the policy that this process was started with."""
        keys = json.loads(os.environ.get(_VARIABLE) or "{}")
        return cls(**keys | {"models": tuple(keys.get("models", ()))})

    def environment(self) -> dict[str, str]:
        """Returns the variable that gives it to another process."""
        return {_VARIABLE: json.dumps(asdict(self))}

    def allows(self, host: str | None) -> bool:
        """Whether a dashboard that listens on `host` runs studies. No host means every address."""
        return listening.is_loopback(host or "") if self.on is None else self.on

    def out_of_room(self, more: int = 0) -> str | None:
        """Returns a sentence if the studies, with `more` bytes, take more disk than they may."""
        if more + sum(map(uploads.size_of, studies().values())) <= self.disk_gb * 1e9:
            return None
        return (
            f"The studies of this dashboard may take {self.disk_gb:g} GB in all, and that is used "
            "up. Delete one, or start the dashboard with a larger --studies-gb."
        )


def studies() -> dict[str, Path]:
    """Returns the folders of the studies that the page made, by name, with the newest first."""
    folders = [ours.parent.absolute() for ours in HOME.glob(f"[!.]*/{PAGE}")]
    return {folder.name: folder for folder in sorted(folders, key=_started, reverse=True)}


def _started(folder: Path) -> float:
    try:
        return (folder / PAGE).stat().st_mtime
    except OSError:  # another visitor has just deleted it
        return 0
