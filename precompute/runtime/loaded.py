"""A model that is already loaded, which a run uses in place of loading its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from reasonscope.errors import UserError
from reasonscope.study import Settings

if TYPE_CHECKING:
    from reasonscope.backend.engine import Engine


@dataclass(frozen=True)
class Loaded:
    engine: "Engine"
    weights: str | None  # what identifies them in a part's key
    random_weights: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        """The keys of a study that this model decides."""
        card, engine = self.engine.card, self.engine
        return {
            "model": card.name,
            "revision": card.revision,
            "device": str(engine.device) if engine.device.type == "cuda" else engine.device.type,
            "dtype": str(engine.network.dtype).removeprefix("torch."),
            "random_weights": self.random_weights,
        }


_LENT: dict[tuple[str, str | None], Loaded] = {}  # by name and revision


@contextmanager
def lending(loaded: Loaded) -> Iterator[None]:
    """Meanwhile, a study that names this model gets its card and engine."""
    key = loaded.engine.card.name, loaded.engine.card.revision
    if _LENT.setdefault(key, mine := replace(loaded)) is not mine:
        raise UserError(f"Another study is running on {key[0]}. Wait until it ends.")
    try:
        yield
    finally:
        del _LENT[key]


def is_lent(loaded: Loaded) -> bool:
    """Whether a run is using this model now."""
    return any(each.engine is loaded.engine for each in list(_LENT.values()))


def lent(study: Settings, model: str) -> Loaded | None:
    """The loaded model that stands for one of the study's, if there is one."""
    return _LENT.get((model, study.revision)) if model == study.model else None
