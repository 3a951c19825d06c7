"""The sections that say how vectors are made and how the model is asked."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from reasonscope.study.base import Layers, Name, Section, SteerFrom, Strengths
from reasonscope.study.tasks import TableKeys
from reasonscope.vectors import Mode

ReplyPart = Literal["thought", "answer", "both"]
Pool = Literal["answer", "mean", "last", "last_prompt_token"]
Texts = str | Annotated[tuple[str, ...], Field(min_length=1)]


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
        "probe", description="probe (logistic), mean_difference, pca, or a method of your own."
    )
    samples: int = Field(
        0, ge=0, description="Sampled replies to each prompt, beside the greedy one, to find pairs."
    )
    min_pairs: int = Field(10, ge=2, description="A task with fewer pairs gives no vector.")
    steps: int = Field(300, ge=1, description="Full-batch Adam steps.")
    learning_rate: float = Field(1e-3, gt=0, description="Adam's learning rate.")


class Placement(Section):
    """Where and how a contrast's or a file's vector acts."""

    layer: NonNegativeInt | Layers | None = Field(
        None, description='Its one layer, or a list or "all" for dev to choose among.'
    )
    layers: Layers | None = Field(None, description='Layers at which it acts at once, or "all".')
    mode: Mode | None = Field(
        None,
        description="add (the default); ablate to project the direction out; or clamp to set the "
        "projection on it to what would have been added.",
    )
    examples: tuple[str, ...] = Field((), description="Prompts that the Live page offers.")

    @model_validator(mode="after")
    def _one_placement(self) -> Self:
        if self.layer is not None and self.layers is not None:
            raise ValueError("give layer (to choose among) or layers (to act at once), not both")
        return self


class Contrast(Placement, TableKeys):
    """A vector that leads from the activations of negative examples to those of positive ones.

    With a `file`, each text is a template in which {name} stands for that column's cell.
    """

    prompt: str | None = Field(
        None, description='The user message. By default a prompt column, or "Tell me something."'
    )
    positive: Texts | None = Field(None, description="The replies that positive strengths favour.")
    negative: Texts | None = Field(None, description="The replies that they move away from.")
    positive_prompt: Texts | None = Field(None, description="The prompts that they favour.")
    negative_prompt: Texts | None = Field(None, description="The prompts that they move away from.")
    reply: Texts | None = Field(None, description="The reply that both sides share.")
    spans: str | None = Field(
        None,
        description="A column that lists labelled spans of the reply. positive is then a label, "
        "and negative is another or, by default, the rest of the reply.",
    )
    max_pairs: int = Field(1000, ge=1, description="At most this many pairs from a table.")
    pool: Pool | None = Field(None, description="The tokens that are read. It follows the data.")
    balance: bool = Field(True, description="Take the answer's letter out of the activations.")
    method: Name | Annotated[tuple[Name, ...], Field(min_length=1)] = Field(
        "mean_difference", description="How the sides become a vector; a list makes one for each."
    )
    feature: NonNegativeInt | None = Field(
        None, description="For sae_feature: the feature. By default, the one that best separates."
    )
    heads: int | None = Field(None, ge=1, description="For iti: how many heads are shifted.")
    steer_from: SteerFrom | None = Field(
        None, description="The first position steered: the study's, or the prompt for ablation."
    )
    tasks: tuple[Name, ...] = Field((), description="Tasks to sweep it on.")
    strengths: Strengths | None = Field(
        None, description="Its strengths on those tasks, if not the study's."
    )

    def methods(self, name: str) -> dict[str, str]:
        """The method of each vector that the contrast of this name gives, by the vector's name."""
        if isinstance(self.method, str):
            return {name: self.method}
        return {f"{name}.{method}": method for method in self.method}

    @model_validator(mode="before")
    @classmethod
    def _ablation_has_one_strength(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and given.get("mode") == "ablate"):
            return given
        if given.get("strengths") not in (None, [1], (1,)):
            raise ValueError("ablation removes the whole direction; remove strengths")
        return given | {"strengths": [1.0]}

    @model_validator(mode="after")
    def _check(self) -> Self:
        replies = self._given("positive", "negative")
        prompts = self._given("positive_prompt", "negative_prompt")
        if not self.has_table:
            for key in self._given("sheet", "spans", "separator", "folder"):
                raise ValueError(f"{key} applies to a table; add file, or remove it")
            if not (replies or prompts):
                raise ValueError("give a file, or lists of positive and negative texts")
        for key in [*replies, *prompts, *self._given("reply")]:
            single = isinstance(text := getattr(self, key), str)
            if self.has_table and not single:
                raise ValueError(f'with a file, {key} is one template, such as "{{answer}}"')
            if single and not self.has_table and (key in replies or re.search(r"\{\w+\}", text)):
                raise ValueError(f"{key} takes a list of texts; for a template, add file")
        if self.spans:
            if not (self.reply and self.positive) or self.positive == self.negative:
                raise ValueError("spans needs reply, and in positive a label that negative lacks")
            if prompts or self.separator or self.pool not in (None, "mean", "last"):
                raise ValueError("spans takes one prompt, no separator, and pool mean or last")
            return self
        for sides in (replies, prompts):
            if len(sides) == 1:
                other = "negative" if "positive" in sides[0] else "positive"
                raise ValueError(f"{other}{sides[0][len(other) :]} is missing; give both sides")
        if prompts and self.prompt is not None:
            raise ValueError("give prompt, or positive_prompt and negative_prompt, not both")
        if self.reply is not None and (replies or not prompts):
            raise ValueError(
                "reply follows positive_prompt and negative_prompt, or goes with spans"
            )
        return self
