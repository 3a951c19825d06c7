"""The `[trained.NAME]` sections of a study file: vectors that are fitted by gradient."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator

from reasonscope.study.base import Name, SteerFrom, Strengths
from reasonscope.study.core import Placement

Objective = Literal["answer", "preference", "reward"]
OBJECTIVES: tuple[Objective, ...] = get_args(Objective)  # each is also its vectors' `method`
TRAINED_STRENGTHS = (0.5, 1.0, 1.5)


class Trained(Placement):
    """A vector that is fitted by gradient, with the model's weights frozen."""

    task: Name | None = Field(None, description="The task whose train items it is fitted to.")
    contrast: Name | None = Field(
        None, description="In place of a task: the contrast whose pairs of replies it is fitted to."
    )
    objective: Objective = Field(
        "answer",
        description="answer: the right answer's likelihood. preference: the better of two replies. "
        "reward: the score of sampled replies.",
    )
    scorer: Name | None = Field(None, description="What gives the reward; by default, the task's.")
    tasks: tuple[Name, ...] | None = Field(
        None, description="Tasks to judge it on; by default its own, or its contrast's."
    )
    strengths: Strengths = Field(
        TRAINED_STRENGTHS, description="Multiples of the vector as it was trained."
    )
    steer_from: SteerFrom = Field("last_prompt_token", description="The first position steered.")
    epochs: int = Field(10, ge=1, le=1000, description="The most passes over the train items.")
    patience: int = Field(3, ge=1, description="It stops after this many checks with no dev gain.")
    batch: int = Field(32, ge=2, le=1024, description="Items in one step.")
    learning_rate: float = Field(
        0.05, gt=0, description="The length of a step, as a share of the residual norm."
    )
    kl_weight: float = Field(
        0.1, ge=0, description="Weight of the KL divergence on neutral text; 0 for none."
    )
    samples: int = Field(
        8, ge=2, le=256, description="For reward, and preference on a task: replies to each item."
    )
    beta: float = Field(0.1, gt=0, description="For preference: the scale of a pair's margin.")

    @model_validator(mode="before")
    @classmethod
    def _pairs_are_preferences(cls, given: Any) -> Any:
        pairs = isinstance(given, dict) and given.get("contrast")
        return {"objective": "preference"} | given if pairs else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.task is None) == (self.contrast is None):
            raise ValueError("give the task that it is trained on, or else a contrast")
        if self.contrast and self.objective != "preference":
            raise ValueError("a contrast's pairs have no answer or reward; remove objective")
        if self.scorer and self.objective != "reward":
            raise ValueError('scorer gives a reward; set objective = "reward", or remove it')
        if self.mode not in (None, "add"):
            raise ValueError("a trained vector is added; remove mode")
        return self
