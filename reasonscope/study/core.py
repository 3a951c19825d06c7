"""The sections that say how vectors are made and how the model is asked."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from reasonscope.study.base import Layers, Name, Section, Strengths

ReplyPart = Literal["thought", "answer", "both"]


class Thinking(Section):
    """For models that think before they answer."""

    budget: int | None = Field(
        None, ge=1, description="Tokens for the thought; the answer then gets max_new_tokens more."
    )
    pool: ReplyPart = Field("both", description="The part of a reply that is pooled.")
    steer: ReplyPart = Field("both", description="The part of a reply that is steered.")

    @property
    def separate(self) -> bool:
        """Whether a reply's thought must be told from its answer while generating."""
        return self != Thinking()


class Extraction(Section):
    """How a task's vector is made."""

    method: Name = Field(
        "probe", description="probe (logistic), mean_difference, or a method of your own."
    )
    samples: int = Field(
        0, ge=0, description="Sampled replies to each prompt, beside the greedy one, to find pairs."
    )
    min_pairs: int = Field(10, ge=2, description="A task with fewer pairs gives no vector.")
    steps: int = Field(300, ge=1, description="Full-batch Adam steps.")
    learning_rate: float = Field(1e-3, gt=0, description="Adam's learning rate.")


class Contrast(Section):
    """A vector from two lists of texts, which leads from the residuals of one to the other's."""

    positive: tuple[str, ...] = Field(min_length=1, description="What positive strengths favour.")
    negative: tuple[str, ...] = Field(min_length=1, description="What they move away from.")
    prompt: str = Field(
        "Tell me something.", description="The user message to which each text is the reply."
    )
    method: Name | tuple[Name, ...] = Field(
        "mean_difference", description="How the sides become a vector; a list makes one for each."
    )
    layer: NonNegativeInt | Layers | None = Field(
        None, description='Its layer, or a list or "all" for dev to choose among.'
    )
    examples: tuple[str, ...] = Field((), description="Prompts that the Live page offers.")
    tasks: tuple[Name, ...] = Field((), description="Tasks to sweep it on.")
    strengths: Strengths | None = Field(
        None, description="Its strengths on those tasks, if not the study's."
    )

    def methods(self, name: str) -> dict[str, str]:
        """The method of each vector that the contrast of this name gives, by the vector's name."""
        if isinstance(self.method, str):
            return {name: self.method}
        return {f"{name}.{method}": method for method in self.method}
