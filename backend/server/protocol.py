"""What a request may hold, its limits, and the shape of a refusal."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from starlette.responses import JSONResponse

from reasonscope.study.base import SteerFrom
from reasonscope.study.core import ReplyPart

MAX_BODY_BYTES = 2**23
MAX_CHARACTERS = 2**20  # of all messages
MAX_TOKENS = 4096  # of one reply
MAX_THOUGHT = 2**15  # more of them, for a thought with a budget of its own
MAX_ARMS = 64  # replies to one request: `n`, or `strengths`
MAX_STEERING = 256  # entries
MAX_REQUESTS = 64  # running or waiting

# These bounds are far past any fluent text, and keep activations finite.
Strength = Annotated[float, Field(ge=-1000, le=1000)]
Value = Annotated[float, Field(ge=-1e6, le=1e6)]
Text = Annotated[str, Field(max_length=MAX_CHARACTERS)]  # a bound also checks for valid Unicode


class Refusal(Exception):
    """An error in OpenAI's shape. `param` names the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.status, self.param = status, param

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": None}}

    def response(self) -> JSONResponse:
        wait = {"Retry-After": "1"} if self.status in (429, 503) else None
        return JSONResponse(self.body(), self.status, wait)


class Strict(BaseModel):
    """A setting that would be ignored is refused instead. As with OpenAI, null means absent."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Text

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
    mode: Literal["add", "ablate"] = "add"
    steer_from: SteerFrom = "generated"
    part: ReplyPart = "both"
    strength: Strength = 1.0

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        given = self.model_fields_set
        raw = given - {"strength", "mode", "steer_from", "part"} == {"values", "layer"}
        if not raw and given != {"vector", "strength"}:
            raise ValueError("give `vector` and `strength`, or `values` and `layer`")
        return self


class Prompted(Strict):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    steering: list[Steering] = Field([], max_length=MAX_STEERING)
    chat_template_kwargs: dict[Text, bool | int | float | Text] | None = None  # None: the run's

    @field_validator("messages")
    @classmethod
    def _not_too_long(cls, messages: list[Message]) -> list[Message]:
        if sum(len(message.content) for message in messages) > MAX_CHARACTERS:
            raise ValueError(f"at most {MAX_CHARACTERS:,} characters in all")
        return messages


class Sampled(Prompted):
    max_tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    thinking_budget: int | None = Field(None, ge=1, le=MAX_THOUGHT)  # beside `max_tokens`
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = None


class StreamOptions(Strict):
    include_usage: bool = False


class ChatRequest(Sampled):
    model: Text
    max_completion_tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    n: int = Field(1, ge=1, le=MAX_ARMS)
    stop: list[Annotated[str, Field(min_length=1, max_length=200)]] = Field([], max_length=4)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Many clients always send these; they are accepted at the values that change nothing.
    frequency_penalty: float = Field(0, ge=0, le=0)
    presence_penalty: float = Field(0, ge=0, le=0)
    user: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class ArmsRequest(Sampled):
    """One reply for each of `strengths`, which multiplies the whole of `steering`."""

    strengths: list[Strength] = Field(min_length=1, max_length=MAX_ARMS)


class InspectRequest(Prompted):
    """A reply, to be replayed with and without `steering`."""

    tokens: list[Annotated[int, Field(ge=0)]] = Field(
        min_length=1, max_length=MAX_THOUGHT + MAX_TOKENS, fail_fast=True
    )
