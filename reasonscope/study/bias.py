"""Settings of the fixed-bias study."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, model_validator

from reasonscope.study.base import ModelName, Section
from reasonscope.study.sae import SaeSettings
from reasonscope.study.scorers import Endpoint

Format = Literal["english", "logic", "symbols"]
Set = Literal["set1", "set2", "set4", "set5", "siblings", "exception"]
Readout = Literal["written", "likelihood"]


class Hosted(Endpoint):
    """A model behind an OpenAI-compatible endpoint, which answers the puzzles."""

    name: str | None = Field(None, description="What to call it in the results, if not its id.")

    @property
    def label(self) -> str:
        return self.name or self.model


class Mechanism(Section):
    """Probes, patching, the logit lens and SAE features, in the study's own model."""

    enabled: bool = Field(True, description="Run these analyses.")
    set: Literal["set1", "set2", "set4", "set5"] = Field("set5", description="The puzzles to use.")
    items: int = Field(200, ge=8, description="Puzzles drawn at a time, and most kept of a class.")
    min_class: int = Field(50, ge=4, description="Draw more until each answer has this many.")
    max_items: int = Field(2000, ge=8, description="Stop drawing at this many.")
    pairs: int = Field(32, ge=1, description="Pairs of puzzles to patch, each way.")
    sae: SaeSettings | None = Field(None, description="The steered layer's SAE, if not [sae].")
    sae_layers: dict[NonNegativeInt, SaeSettings] | None = Field(
        None, description="Layers to compare in its place, each with its SAE; {} for none."
    )


class Bias(Section):
    """Does a model follow the evidence, or always generalise the same way?"""

    models: tuple[ModelName, ...] = Field((), description="Local models besides the study's own.")
    hosted: tuple[Hosted, ...] = Field((), description="Hosted models.")
    sets: tuple[Set, ...] = Field(get_args(Set), min_length=1, description="The puzzle sets.")
    heights: tuple[Annotated[int, Field(ge=1, le=4)], ...] = Field(
        (), description="Heights of deeper trees, each with a hidden property, membership, subtype."
    )
    formats: tuple[Format, ...] = Field(
        ("english",), min_length=1, description="Mechanism and steering use the first."
    )
    items: int = Field(200, ge=2, le=100_000, description="Puzzles in each condition.")
    readouts: tuple[Readout, ...] = Field(
        get_args(Readout),
        min_length=1,
        description="How local models answer: by a written reply, or by which rule is likeliest."
        " Mechanism and steering use the first.",
    )
    max_new_tokens: int = Field(128, ge=1, description="Longest written reply of a local model.")
    mechanism: Mechanism = Field(Mechanism(), description="What to look for inside the model.")
    strengths: tuple[float, ...] | None = Field(
        None, description="For steering the puzzles. Default: the study's. Empty: no steering."
    )
    steered_items: int = Field(200, ge=2, description="Most puzzles steered in each condition.")

    @model_validator(mode="after")
    def _nothing_twice(self) -> Self:
        lists = {key: getattr(self, key) for key in ("sets", "heights", "formats", "readouts")}
        lists["models and hosted"] = [*self.models, *(hosted.label for hosted in self.hosted)]
        for key, values in lists.items():
            if len(set(values)) < len(values):
                raise ValueError(f"an entry of {key} is listed twice; remove or rename it")
        return self
