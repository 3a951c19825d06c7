"""A steered conversation in Python. It runs the live backend's code, so its replies are Live's."""

from collections.abc import Iterable, Mapping, Sequence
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
from reasonscope.backend.server.replay import Replay, Reply
from reasonscope.backend.server.service import Service
from reasonscope.backend.steering import Thought
from reasonscope.errors import UserError
from reasonscope.vectors import Vector
from reasonscope.vectors.transport import steering_entries

Body = TypeVar("Body", bound=BaseModel)


class Chat:
    """A conversation under some vectors, held at several strengths at once.

    `messages` come before the first turn, and `histories` holds each strength's turns so far.
    `decoding` takes `max_tokens`, `temperature`, `top_p`, `seed`, `noise_key` and
    `thinking_budget`, as the backend's `/v1/arms` does, except that it is greedy by default.
    `part` is the part of a thinking model's reply that is steered.
    """

    def __init__(
        self,
        model: Model,
        steering: Vector | Iterable[Vector],
        strengths: float | Iterable[float],
        messages: Messages = (),
        *,
        part: str = "both",
        chat_template_kwargs: dict[str, Any] | None = None,
        **decoding: Any,
    ) -> None:
        self.model, self._opening = model, [dict(message) for message in messages]
        listed = strengths if isinstance(strengths, Iterable) else [strengths]
        self.histories: dict[float, list[dict[str, str]]] = {float(each): [] for each in listed}
        self.ties: dict[float, int | None] = {}
        vectors = [steering] if isinstance(steering, Vector) else steering
        self._decoding = {"temperature": 0.0} | decoding
        self._shared = {
            "steering": steering_entries(vectors, part),
            "strengths": list(self.histories),
            "chat_template_kwargs": model._template(None) | (chat_template_kwargs or {}),
        }

    def send(
        self,
        text: str,
        options: Sequence[str] = (),
        prefill: str = "",
        *,
        recorded: Mapping[float, Tokens | str] | None = None,
        recorded_dtype: str | None = None,
    ) -> dict[float, str]:
        """Add a user's message, and return the reply at each strength.

        The first message may have `options`. Its reply is then `prefill` and the likeliest of them.
        `recorded` gives earlier replies by strength, and `recorded_dtype` their precision if it was
        not the model's. One is kept if the model would write it but for ties within rounding.
        `ties` then holds their number, and None for a reply that was written afresh.
        """
        if unknown := set(recorded or ()) - set(self.histories):
            raise UserError(f"recorded: this chat has no strength {unknown.pop()!r}.")
        engine, message = self.model.engine, {"role": "user", "content": text}
        service = Service(engine, Library(engine, None))
        asked = [[*history, message] for history in self.histories.values()]
        # Every history begins with the same message.
        given = self._shared | {"messages": [*self._opening, *(own[0] for own in asked[:1])]}
        given["recorded"] = [(recorded or {}).get(strength) for strength in self.histories]
        given["recorded_dtype"] = recorded_dtype
        try:
            if options and any(self.histories.values()):
                raise UserError("Only the first message of a chat can have options.")
            if options:
                given |= {"options": options, "prefill": prefill}
                written = likeliest(service, _checked(OptionsRequest, given))
            else:
                given |= self._decoding | {"histories": [own[1:] for own in asked]}
                written = _generate(service, _checked(ArmsRequest, given))
        except ApiError as error:
            raise UserError(str(error)) from None
        texts = ["".join(service.pieces.split(each.tokens)) for each in written]
        self.ties = dict(zip(self.histories, (each.ties for each in written), strict=True))
        for history, reply in zip(self.histories.values(), texts, strict=True):
            history += [message, {"role": "assistant", "content": reply}]
        return dict(zip(self.histories, texts, strict=True))


def _checked(kind: type[Body], given: dict[str, Any]) -> Body:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def _generate(service: Service, body: ArmsRequest) -> list[Reply]:
    arms = arm_rows(service, body)
    replay = Replay(service, body, arms)
    service.engine.run(replay.rows, [replay])
    replies = replay.confirmed()
    rows = {arm: row for arm, row in enumerate(arms) if arm not in replies}
    while rows:  # a thought that ends is followed by its answer's row
        ran, rows = rows, {}
        for (arm, row), end in zip(ran.items(), service.engine.run([*ran.values()]), strict=True):
            replies[arm] = Reply([*row.reply, *end.tokens], end.reason)
            if isinstance(row, Thought) and end.reason == "stop":
                rows[arm] = row.answer(end.tokens)
    return [replies[arm] for arm in range(len(arms))]
