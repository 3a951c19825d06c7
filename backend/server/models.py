"""Model names, by which any OpenAI client can choose a vector and a strength."""

from pydantic import TypeAdapter, ValidationError

from reasonscope.backend.server.errors import ApiError
from reasonscope.backend.server.protocol import Json, Strength
from reasonscope.backend.server.service import Service
from reasonscope.backend.server.steered_rows import ScaledVector
from reasonscope.vectors import UNSTEERED

_STRENGTH = TypeAdapter[float](Strength)


def listing(service: Service) -> Json:
    """The body of `GET /v1/models`: the model, and each vector at its study's strengths."""
    names = [service.card.name] + [
        f"{name}@{strength:.15g}"
        for name, strengths in service.library.published().strengths.items()
        for strength in strengths
    ]
    return {"object": "list", "data": [entry(name) for name in names]}


def entry(name: str) -> Json:
    """OpenAI's description of the model with this name."""
    return {"id": name, "object": "model", "created": 0, "owned_by": "reasonscope"}


def named_in(service: Service, model: str) -> list[ScaledVector]:
    """The vector that a name such as tone@0.3 asks for, or none for the unsteered model."""
    if model in (service.card.name, UNSTEERED):
        return []
    name, _, number = model.rpartition("@")
    try:
        strength = _STRENGTH.validate_python(number)
    except ValidationError:
        forms = f"{service.card.name}, {UNSTEERED} or VECTOR@STRENGTH, such as tone@0.3"
        raise ApiError(404, f"give {forms}", "model") from None
    return [service.named(name, strength, "model", 404)]
