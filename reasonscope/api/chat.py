"""A steered conversation in Python. It runs the live backend's code, so its replies are Live's."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from reasonscope.api.model import Model
from reasonscope.api.routes import OptionsRequest, likeliest
from reasonscope.backend.model import Messages
from reasonscope.backend.rows import Tokens
from reasonscope.backend.server.errors import ApiError
from reasonscope.backend.server.library import Library
from reasonscope.backend.server.live import arm_rows
from reasonscope.backend.server.protocol import ArmsRequest
from reasonscope.backend.server.service import Service
from reasonscope.backend.steering import Thought
from reasonscope.errors import UserError
from reasonscope.vectors import Vector
from reasonscope.vectors.transport import steering_entries

Body = TypeVar("Body", bound=BaseModel)


class Chat:
    """A conversation under some vectors at one strength. `messages` holds it so far.

    `decoding` takes `max_tokens`, `temperature`, `top_p`, `seed`, `noise_key` and
    `thinking_budget`, as the backend's `/v1/arms` does, except that it is greedy by default.
    `part` is the part of a thinking model's reply that is steered.
    """

    def __init__(
        self,
        model: Model,
        steering: Vector | Iterable[Vector] = (),
        strength: float = 1.0,
        messages: Messages = (),
        *,
        part: str = "both",
        chat_template_kwargs: dict[str, Any] | None = None,
        **decoding: Any,
    ) -> None:
        self.model, self.messages = model, [dict(message) for message in messages]
        vectors = [steering] if isinstance(steering, Vector) else steering
        self._decoding = {"temperature": 0.0} | decoding
        self._shared = {
            "steering": steering_entries(vectors, part),
            "strengths": [strength],
            "chat_template_kwargs": model._template(chat_template_kwargs),
        }

    def send(self, text: str, options: Sequence[str] = (), prefill: str = "") -> str:
        """Add a user's message, and return the reply.

        With `options`, nothing is generated: the reply is `prefill` and the likeliest of them.
        """
        engine, asked = self.model.engine, [*self.messages, {"role": "user", "content": text}]
        service = Service(engine, Library(engine, None))
        given = self._shared | {"messages": asked}
        try:
            if options:
                choice = {"options": options, "prefill": prefill}
                [tokens] = likeliest(service, _checked(OptionsRequest, given | choice))
            else:
                tokens = _generate(service, _checked(ArmsRequest, given | self._decoding))
        except ApiError as error:
            raise UserError(str(error)) from None
        reply = "".join(service.pieces.split(tokens))
        self.messages = [*asked, {"role": "assistant", "content": reply}]
        return reply


def _checked(kind: type[Body], given: dict[str, Any]) -> Body:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def _generate(service: Service, body: ArmsRequest) -> Tokens:
    [row] = arm_rows(service, body)
    [end] = service.engine.run([row])
    if isinstance(row, Thought) and end.reason == "stop":
        return end.tokens + service.engine.run([row.answer(end.tokens)])[0].tokens
    return end.tokens
