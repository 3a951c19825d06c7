"""Models behind an endpoint, and the `[scorers.NAME]` sections that make judges of them."""

import re
from typing import Annotated, Self

from pydantic import Field, JsonValue, NonNegativeInt, StringConstraints, model_validator

from reasonscope.study.base import Section

OPENROUTER = "https://openrouter.ai/api/v1"
# In a rubric, {name} is filled in and {{name}} is literal. Any other brace is just text.
FIELD = re.compile(r"\{(\{\w+\})\}|\{([^\W\d]\w*)\}")
FIELDS = ("question", "reference", "reply")


class Endpoint(Section):
    """A model behind an OpenAI-compatible endpoint. Keys come from the environment alone."""

    model: str = Field(min_length=1, description="The endpoint's id for the model.")
    # No user name, query or fragment: they are where a secret would get into the results.
    base_url: Annotated[str, StringConstraints(pattern=r"^https?://[^\s@?#\\/][^\s@?#\\]*$")] = (
        Field(OPENROUTER, description="The endpoint, up to /chat/completions.")
    )
    parameters: dict[str, JsonValue] = Field(
        {"temperature": 0, "max_tokens": 1024}, description="The rest of each request's body."
    )
    concurrency: int = Field(8, ge=1, le=64, description="Calls in flight at once.")


class Judge(Endpoint):
    """A model that scores each reply by a rubric."""

    rubric: str = Field(
        min_length=1, description="What to score. It may name {question}, {reference} and {reply}."
    )
    scale: tuple[NonNegativeInt, NonNegativeInt] = Field(
        (0, 9), description="The judge's lowest and highest score, which are stored as 0 and 1."
    )
    guard: bool = Field(
        True, description="As a further score, a clear fall blocks a claim. False: only reported."
    )
    parameters: dict[str, JsonValue] = Field(
        {"temperature": 0, "max_tokens": 16, "logprobs": True, "top_logprobs": 20},
        description="The rest of each request's body.",
    )

    @property
    def fields(self) -> set[str]:
        """The names that the rubric asks to have filled in."""
        return {name for _, name in FIELD.findall(self.rubric) if name}

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in sorted(self.fields - set(FIELDS)):
            raise ValueError(
                f"the rubric names {{{name}}}; use {{question}}, {{reference}} or {{reply}}, "
                "or double the braces to keep them as text"
            )
        if self.scale[0] >= self.scale[1]:
            raise ValueError("scale is the lowest score and then a higher one, such as [0, 100]")
        return self
