"""What a request may hold, and its limits."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from reasonscope.backend.server.errors import ApiError
from reasonscope.study.base import SteerFrom
from reasonscope.study.core import ReplyPart
from reasonscope.vectors import Mode
from reasonscope.vectors.transport import unpack

MAX_BODY_BYTES = 2**23
MAX_CHARACTERS = 2**20  # of all messages or prompts
MAX_MESSAGES = 2**13
MAX_ECHOED = 2**18  # tokens, in all of a response's choices
MAX_ARMS = 64  # replies to one request: `n` for each prompt, or `strengths`
MAX_STEERING = 256  # entries
MAX_STOPS = 32
MAX_REQUESTS = 64  # running or waiting
DEFAULT_TOKENS = 4096  # of a reply to messages

Json = dict[str, Any]

# Clients send these settings unasked. They are accepted at the values that change nothing.
NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "min_p": [0],
    "modalities": [["text"]],
    "parallel_tool_calls": [False, True],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_k": [0, -1],
    "verbosity": ["medium"],
}
# These concern a provider's accounts and caches, so no value of theirs changes a reply.
LABELS = {
    "metadata",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
}

# These bounds are far past any fluent text, and keep float32 and bf16 activations finite.
Strength = Annotated[float, Field(ge=-1000, le=1000)]
Value = Annotated[float, Field(ge=-1e6, le=1e6)]
Text = Annotated[str, Field(max_length=MAX_CHARACTERS)]  # a bound also checks for valid Unicode
NonEmptyText = Annotated[Text, Field(min_length=1)]
AnyTokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
TokenIds = Annotated[AnyTokenIds, Field(min_length=1)]
TemplateArguments = dict[Text, bool | int | float | Text]


class Nullable(BaseModel):
    """A model in which null means that a field is absent, as in OpenAI's API."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class Strict(Nullable):
    """A model that refuses unknown fields, so that no setting is silently ignored."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Message(Nullable):
    """A chat message. Clients send whole replies back as history, so unknown fields are ignored."""

    role: Literal["system", "user", "assistant"]
    content: Text
    reasoning_content: Text = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: list[Any] = Field([], max_length=0)

    @model_validator(mode="before")
    @classmethod
    def _a_reply_may_be_only_thought(cls, data: Any) -> Any:
        bare = isinstance(data, dict) and data.get("content") is None
        return data | {"content": ""} if bare and data.get("role") == "assistant" else data

    @field_validator("role", mode="before")
    @classmethod
    def _developer_is_system(cls, role: Any) -> Any:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise ValueError("only text parts are supported")
        return "".join(part["text"] for part in content)


class Steering(Strict):
    """One of the run's vectors at a strength, or values added to a layer as they are."""

    vector: Text | None = None
    values: list[Value] | None = Field(None, fail_fast=True)
    layer: int | None = Field(None, ge=0)
    site: Literal["resid", "z"] = "resid"
    head: int | None = Field(None, ge=0)
    mode: Mode = "add"
    steer_from: SteerFrom = "generated"
    part: ReplyPart = "both"
    strength: Strength = 1.0

    @field_validator("values", mode="before")
    @classmethod
    def _unpack(cls, values: Any) -> Any:
        try:
            return unpack(values).tolist() if isinstance(values, str) else values
        except ValueError:
            raise ValueError("give a list of numbers, or little-endian float32 in base64") from None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        given = self.model_fields_set
        by_value = given >= {"values", "layer"} and "vector" not in given
        if not by_value and given != {"vector", "strength"}:
            raise ValueError("give `vector` and `strength`, or `values` and `layer`")
        return self


def _check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise ValueError(f"at most {MAX_CHARACTERS:,} characters in all")


def _length(messages: Iterable[Message]) -> int:
    return sum(len(each.content) + len(each.reasoning_content) for each in messages)


class Steered(Strict):
    """A request that may be steered."""

    steering: list[Steering] = Field([], max_length=MAX_STEERING)


class Prompted(Steered):
    """A request whose prompt is chat messages."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    chat_template_kwargs: TemplateArguments | None = None  # else the run's

    @field_validator("messages")
    @classmethod
    def _not_too_long(cls, messages: list[Message]) -> list[Message]:
        _check_length(_length(messages))
        return messages


class Sampled(Steered):
    """A request that generates tokens."""

    max_tokens: int | None = Field(None, ge=1)
    thinking_budget: int | None = Field(None, ge=1)  # `max_tokens` then counts only the answer
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = None


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class OpenAiRequest(Sampled):
    """The fields that chat and text completions share."""

    model: Text
    n: int = Field(1, ge=1, le=MAX_ARMS)
    stop: list[Annotated[str, Field(min_length=1, max_length=200)]] = Field(
        [], max_length=MAX_STOPS
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _drop_harmless(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if k not in LABELS and v not in NEUTRAL.get(k, ())}

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class ChatRequest(OpenAiRequest, Prompted):
    """The body of `POST /v1/chat/completions`."""

    max_completion_tokens: int | None = Field(None, ge=1)
    reasoning_effort: Literal["low", "medium", "high"] | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)


class CompletionRequest(OpenAiRequest):
    """The body of `POST /v1/completions`."""

    prompt: list[NonEmptyText | TokenIds] = Field(min_length=1, max_length=MAX_ARMS)
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)

    @property
    def scores_prompt(self) -> bool:
        """Whether the prompt's own tokens are to be given log-probabilities."""
        return self.echo and self.logprobs is not None

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _as_a_batch(cls, prompt: Any, validate: Callable[[Any], list[Any]]) -> list[Any]:
        batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        try:
            prompts = validate(prompt if batch else [prompt])
        except ValidationError:  # its own words would be about just one of these forms
            raise ValueError(
                f"give a text of 1 to {MAX_CHARACTERS:,} characters, a list of token ids, or a "
                f"list of up to {MAX_ARMS} of those"
            ) from None
        _check_length(sum(len(each) for each in prompts if isinstance(each, str)))
        return prompts

    @model_validator(mode="after")
    def _not_too_many(self) -> Self:
        if len(self.prompt) * self.n > MAX_ARMS:
            raise ApiError(400, f"at most {MAX_ARMS} choices for all prompts together", "n")
        return self


class Replayed(Prompted):
    """One reply for each of `strengths`, which multiplies the whole of `steering`.

    `recorded` may give each an earlier reply, as tokens or text, which then wins ties.
    """

    strengths: list[Strength] = Field(min_length=1, max_length=MAX_ARMS)
    recorded: list[AnyTokenIds | Text | None] = Field([], max_length=MAX_ARMS, fail_fast=True)
    recorded_dtype: Literal["bfloat16", "float16", "float32"] | None = None

    @model_validator(mode="after")
    def _a_record_each(self) -> Self:
        if self.recorded and len(self.recorded) != len(self.strengths):
            raise ApiError(400, "give one, or null, for each strength", "recorded")
        if sum(len(each or ()) for each in self.recorded) > MAX_CHARACTERS:
            raise ApiError(400, f"at most {MAX_CHARACTERS:,} tokens or characters", "recorded")
        return self


class ArmsRequest(Sampled, Replayed):
    """The body of `POST /v1/arms`."""

    # For each strength, the messages of its own that follow the shared ones.
    histories: list[Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)]] = (
        Field([], max_length=MAX_ARMS, fail_fast=True)
    )
    noise_key: int | None = Field(None, ge=0, lt=2**60)  # a study's, in place of `seed`

    @model_validator(mode="after")
    def _a_history_each(self) -> Self:
        if self.histories and len(self.histories) != len(self.strengths):
            raise ApiError(400, "give one for each strength", "histories")
        if any(_length(self.messages + own) > MAX_CHARACTERS for own in self.histories):
            raise ApiError(400, f"at most {MAX_CHARACTERS:,} characters with messages", "histories")
        return self


class InspectRequest(Prompted):
    """A reply, to be replayed with and without `steering`."""

    tokens: TokenIds


class ProjectionRequest(Prompted):
    """A prompt and any reply, to be read along `steering` without being steered."""

    tokens: AnyTokenIds = []


class FeatureRequest(Strict):
    """A feature of an SAE, which is named as in a run's `saes` table or as on Neuronpedia."""

    sae: str = Field(max_length=300)
    feature: int = Field(ge=0)


class NameRequest(Strict):
    """One of the served run's vectors."""

    name: Text
