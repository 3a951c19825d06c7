"""Model names, by which any OpenAI client can choose a vector and a strength."""

from pydantic import TypeAdapter, ValidationError

from reasonscope.backend.server.mix import Term
from reasonscope.backend.server.protocol import Json, Refusal, Strength
from reasonscope.backend.server.service import Service
from reasonscope.vectors import UNSTEERED

_ENTRY = {"object": "model", "created": 0, "owned_by": "reasonscope"}
_STRENGTH = TypeAdapter[float](Strength)


def listing(service: Service) -> Json:
    """The plain model, and each vector at the strengths that the study gives it."""
    names = [service.card.name] + [
        f"{name}@{strength:.15g}"
        for name, strengths in service.library.published().strengths.items()
        for strength in strengths
    ]
    return {"object": "list", "data": [{"id": name, **_ENTRY} for name in names]}


def describe(service: Service, model: str) -> Json:
    """The entry of any name that a request could give, listed or not."""
    named_in(service, model)
    return {"id": model, **_ENTRY}


def named_in(service: Service, model: str) -> list[Term]:
    """The steering that a model name asks for."""
    if model in (service.card.name, UNSTEERED):
        return []
    name, _, number = model.rpartition("@")
    try:
        strength = _STRENGTH.validate_python(number)
    except ValidationError:
        forms = f"{service.card.name}, {UNSTEERED} or VECTOR@STRENGTH, such as tone@0.3"
        raise Refusal(404, f"give {forms}", "model") from None
    return [service.named(name, strength, "model", 404)]
