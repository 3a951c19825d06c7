"""What every section of a study file is built from."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    StringConstraints,
    ValidationInfo,
    field_validator,
)

BACKSLASHES = "Double each backslash, or put the text in 'single quotes'"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_stray_escape(cls, value: object) -> object:
        r"""TOML would quietly spoil "\boxed{}", "\frac" and a pattern's "\b"."""
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and ("\b" in text or "\f" in text):
                raise ValueError(rf"\b and \f are control characters here. {BACKSLASHES}")
        return value


def _beside_study(path: Path, info: ValidationInfo) -> Path:
    return ((info.context or {}).get("folder", Path()) / os.path.expanduser(path)).absolute()


def _model_or_folder(name: str, info: ValidationInfo) -> str:
    folder = _beside_study(Path(name), info)
    is_path = name.startswith((".", "~")) or any(folder.glob("*config.json"))
    return str(folder.resolve()) if is_path else name


def _nonzero(strengths: tuple[float, ...]) -> tuple[float, ...]:
    if not any(strengths):
        raise ValueError("give at least one strength other than 0")
    return tuple(sorted(set(strengths) - {0}))


Strengths = Annotated[tuple[float, ...], AfterValidator(_nonzero)]
StudyPath = Annotated[Path, AfterValidator(_beside_study)]
ModelName = Annotated[str, StringConstraints(min_length=1), AfterValidator(_model_or_folder)]
# Names reach URLs and model names such as "tone@0.3"; "/" is left for the names that stages derive.
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]
SteerFrom = Literal["generated", "last_prompt_token", "prompt"]
Layers = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | Literal["all"]


def listed_layers(layers: int | Layers, n_layers: int) -> list[int]:
    """The layers that a setting names, in order."""
    if isinstance(layers, int):
        return [layers]
    return list(range(n_layers)) if layers == "all" else sorted(set(layers))
