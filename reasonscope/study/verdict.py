"""The `[verdict]` section, and `[vectors.NAME]` for vectors that were made elsewhere."""

from typing import Literal, Self

from pydantic import Field, model_validator

from reasonscope.study.base import Name, Section, SteerFrom, Strengths, StudyPath
from reasonscope.study.core import Placement

OWN_STRENGTHS = (-2.0, -1.0, -0.5, 0.5, 1.0, 2.0)


class VerdictSettings(Section):
    """The controls behind each verdict."""

    random_directions: int = Field(
        8, ge=0, description="Random directions that a claim meets first."
    )
    confirm_directions: int = Field(
        59, ge=1, description="Random directions that a claim must beat in all."
    )
    shuffled_probes: int = Field(
        3, ge=0, description="Probes fitted to shuffled labels, to set beside a claim."
    )
    mean_difference: bool = Field(True, description="Set the difference of means beside a claim.")
    swap: bool = Field(True, description="Also ask the test items with their options moved.")
    max_kl: float = Field(
        2.0, gt=0, description="Fluency fails above this KL on neutral text, in nats a token."
    )
    cost_task: Name | None = Field(
        None,
        description="Where the cost of moving a behaviour is measured. By default, the first task "
        "with right answers.",
    )

    @property
    def directions(self) -> int:
        """How many random directions a claim must beat."""
        return max(self.random_directions, self.confirm_directions)


class VectorFile(Placement):
    """Your own vector. It is judged like any other, and nothing is extracted for it."""

    file: StudyPath = Field(description="A .safetensors, .npy, .pt or .gguf file.")
    scale: Literal["own", "residual"] = Field(
        "own",
        description="own: strength multiplies the file's values. residual: it is a share of the "
        "median residual norm, as for our vectors.",
    )
    steer_from: SteerFrom | None = Field(
        None,
        description="The first position that is steered. By default what an exported file records; "
        "else the prompt for .gguf and for ablation; else the study's.",
    )
    strengths: Strengths | None = Field(
        None,
        description="By default ±0.5, ±1 and ±2 at its own scale, and the study's otherwise.",
    )
    tasks: tuple[Name, ...] | None = Field(
        None, description="Tasks to judge it on; by default all."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mode == "ablate" and (self.strengths or self.scale != "own"):
            raise ValueError("ablation removes the whole direction; remove strengths and scale")
        return self
