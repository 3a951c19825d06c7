"""A set-up of the Live page: the one record behind its link, its requests and its download."""

import base64
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from reasonscope.errors import UserError
from reasonscope.processes import uploads
from reasonscope.study.base import SteerFrom
from reasonscope.study.core import ReplyPart
from reasonscope.vectors import Vector
from reasonscope.vectors.mixing import mixed
from reasonscope.vectors.transport import steering_entries
from reasonscope.views.formats import cell

MOST_BYTES = 2**20  # of a set-up as JSON
MOST_TURNS, MOST_SOURCES = 100, 16
MOST_STRENGTH = MOST_WEIGHT = 1000.0
LINK_CHARACTERS = 6000  # many proxies refuse an address of over 8,000
_HELD = "held."  # starts the id of a set-up that is too long for a link; base64 has no full stop

Label = Annotated[str, Field(min_length=1, max_length=300)]
Strength = Annotated[float, Field(ge=-MOST_STRENGTH, le=MOST_STRENGTH)]
Layer = Annotated[int, Field(ge=0, le=10_000)]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def checked(cls, **fields: Any) -> Self:
        """Returns the record with these fields, or raises a UserError that names one at fault."""
        try:
            return cls(**fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"That does not suit “{first['loc'][0]}”: {first['msg']}.") from None

    def changed(self, **fields: Any) -> Self:
        """Returns a copy with other values for these fields, which are checked."""
        return self.checked(**dict(self) | fields)


class _Source(_Record):
    weight: float = Field(1.0, ge=-MOST_WEIGHT, le=MOST_WEIGHT)

    @property
    def key(self) -> str:
        """Tells it from other sources, whatever their weights."""
        return self.model_dump_json(exclude={"weight"})


class Named(_Source):
    """A vector of the run or, if that has none, of the backend."""

    vector: Label

    @property
    def label(self) -> str:
        return self.vector


class Feature(_Source):
    """An SAE's feature. The SAE is named as in a run's `saes` table, or as on Neuronpedia."""

    sae: Label
    feature: int = Field(ge=0, lt=2**31)

    @property
    def label(self) -> str:
        short = self.sae[:10] if self.sae.startswith("sae-") else self.sae
        return f"feature {self.feature} of {short}"


class File(_Source):
    """An uploaded vector file, by the id under which the dashboard holds it."""

    upload: Label
    name: Label
    layer: Layer | None = None

    @property
    def label(self) -> str:
        return self.name if self.layer is None else f"{self.name}, layer {self.layer}"


class Typed(_Source):
    """The difference of means between two lists of replies."""

    name: Label
    positive: tuple[str, ...] = Field(min_length=1)
    negative: tuple[str, ...] = Field(min_length=1)
    layer: Layer

    @property
    def label(self) -> str:
        return self.name


Source = Named | Feature | File | Typed


class Message(_Record):
    role: Literal["system", "user", "assistant"]
    content: str


class Decoding(_Record):
    """How replies are written. The fields are those of the backend's `/v1/arms`."""

    max_tokens: int = Field(48, ge=1, le=2**20)
    temperature: float = Field(0.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int = Field(0, ge=0, lt=2**53)
    noise_key: int | None = Field(None, ge=0, lt=2**60)  # of a recorded sample, in place of `seed`
    thinking_budget: int | None = Field(None, ge=1, le=2**20)
    chat_template_kwargs: dict[str, bool | int | float | str] = {}


class Setup(_Record):
    """All that Live's replies depend on, besides the model's weights."""

    model: str | None = None
    sources: tuple[Source, ...] = Field((), max_length=MOST_SOURCES)
    strength: Strength = 0.0
    largest: float = Field(0.6, gt=0, le=MOST_STRENGTH)  # the slider's end
    extra: Strength = 0.0  # a further stop, such as the strength of a sent reply
    steer_from: SteerFrom | None = None  # None: each vector's own
    part: ReplyPart = "both"
    system: str = ""
    given: tuple[Message, ...] = ()  # what a sent item says before its question
    turns: tuple[str, ...] = Field((), max_length=MOST_TURNS)  # the user's messages
    options: tuple[str, ...] = ()  # if any, the first reply is `prefill` and the likeliest of them
    prefill: str = ""
    decoding: Decoding = Decoding()

    @property
    def label(self) -> str:
        """What steers, with the weights of a mix."""
        if [source.weight for source in self.sources] in ([], [1]):
            return self.sources[0].label if self.sources else "no vector"
        terms = [f"{cell(each.weight, 'g')} × {each.label}" for each in self.sources]
        return f"({' + '.join(terms).replace(' + −', ' − ')})"

    def label_at(self, strength: float) -> str:
        """The heading of the replies at a strength."""
        return f"{self.label} at {cell(strength, '+g')}" if strength else "Unsteered"

    @property
    def opening(self) -> list[dict[str, str]]:
        """The messages before the first turn."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        return system + [message.model_dump() for message in self.given]

    def without_last_turn(self) -> Self:
        """Returns the set-up one turn earlier. A first turn's options go with it."""
        earlier = self.changed(turns=self.turns[:-1])
        return earlier if earlier.turns else earlier.changed(options=(), prefill="")

    def stops(self, side: int) -> list[float]:
        """Returns the slider's strengths: so many on each side of 0, and any asked for."""
        if not self.sources:
            return [0.0]
        even = [float(f"{self.largest * n / side:.3g}") for n in range(-side, side + 1)]
        return sorted({*even, self.extra, self.strength})

    def steering(self, vectors: Sequence[Vector]) -> list[Vector]:
        """Returns what steers at a strength of 1, given the vector of each source."""
        placed = [replace(v, steer_from=self.steer_from or v.steer_from) for v in vectors]
        return mixed([(v, source.weight) for v, source in zip(placed, self.sources, strict=True)])

    def request(self, steering: Sequence[Vector]) -> dict[str, Any]:
        """Returns the body of a `Conversation` under what `steering` gave."""
        body = {"messages": self.opening, "steering": steering_entries(steering, self.part)}
        choice = {"options": list(self.options), "prefill": self.prefill} if self.options else {}
        return body | self.decoding.model_dump() | choice

    def packed(self) -> str:
        """Returns all but the strength as text for a link. If that is long, the text is an id."""
        written = self.model_dump_json(exclude={"strength"}, exclude_defaults=True).encode()
        if len(written) > MOST_BYTES:
            raise UserError(f"A set-up can hold {MOST_BYTES >> 20} MB of text: shorten this one.")
        text = base64.urlsafe_b64encode(zlib.compress(written, 9)).decode().rstrip("=")
        if len(text) <= LINK_CHARACTERS:
            return text
        return _HELD + uploads.hold("setup.txt", text.encode(), [".txt"]).id

    @classmethod
    def unpacked(cls, text: str) -> Self:
        """Returns the set-up that `packed` gave this text for."""
        try:
            if is_held(text):
                if not (held := uploads.find(text.removeprefix(_HELD))):
                    raise UserError(
                        "This link's conversation was too long for a link, and this dashboard does "
                        "not hold it. Ask its sender for the download."
                    )
                text = held.path.read_text()
            packed = base64.urlsafe_b64decode(text + "==")
            return cls.model_validate_json(zlib.decompressobj().decompress(packed, MOST_BYTES))
        except (ValueError, zlib.error):
            raise UserError("This link's set-up is damaged. It may have been cut short.") from None


def is_held(packed: str) -> bool:
    """Whether a link's set-up lies on this dashboard's disk, and not in the link itself."""
    return packed.startswith(_HELD)
