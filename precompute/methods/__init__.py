"""The ways to make a vector from pairs of activations. Each is a file that registers itself."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from reasonscope.errors import UserError
from reasonscope.registry import Registry
from reasonscope.vectors import Floats, Vector

if TYPE_CHECKING:
    import torch

    from reasonscope.backend.engine import Engine


@dataclass(frozen=True)
class Pairs:
    """One layer's pooled activations on the two sides of a contrast."""

    positive: Floats  # [pair, d_model]
    negative: Floats  # [pair, d_model]; two lists of texts may differ in length
    layer: int
    residual_norm: float  # the median over the tokens that were pooled

    @property
    def x(self) -> Floats:
        """Both sides, [example, d_model]."""
        return np.concatenate([self.positive, self.negative])

    @property
    def y(self) -> Floats:
        """For each example of `x`, 1 if it is positive and 0 if not."""
        return np.repeat(np.array([1, 0], np.float32), [len(self.positive), len(self.negative)])

    def only(self, kept: NDArray[Any]) -> Self:
        """The pairs that a mask or some indices select."""
        return replace(self, positive=self.positive[kept], negative=self.negative[kept])

    def flipped(self, which: NDArray[np.bool_]) -> Self:
        """These pairs, with the two sides of some exchanged."""
        sides = np.stack([self.positive, self.negative])  # [side, pair, d_model]
        positive, negative = np.where(which[:, None], sides[::-1], sides)
        return replace(self, positive=positive, negative=negative)


class Model(Protocol):
    """What a method may ask of the model. Its weights load only when `engine` is first read."""

    @property
    def device(self) -> "torch.device": ...
    @property
    def engine(self) -> "Engine": ...


class Method(Protocol):
    """Any further parameters have defaults, and take the study's settings of the same names."""

    def __call__(self, pairs: Pairs, model: Model, /) -> Vector: ...


METHODS = Registry[Method]("method", __name__)
method = METHODS.register


@dataclass(frozen=True)
class Extractor:
    """A method with its settings. As a part's input, it puts the method's code in the key."""

    name: str
    method: Method
    settings: dict[str, Any]

    @classmethod
    def named(cls, name: str, settings: Mapping[str, Any] | None = None) -> Self:
        """The registered method, with those of the `settings` that it takes."""
        taken = inspect.signature(function := METHODS[name]).parameters
        return cls(name, function, {k: v for k, v in (settings or {}).items() if k in taken})

    def __call__(self, pairs: Pairs, model: Model, **about: Any) -> Vector:
        """The method's vector, scaled by the pairs' norm. `about` sets its name, role and so on."""
        vector = self.method(pairs, model, **self.settings)
        if not isinstance(vector, Vector):
            raise UserError(
                f"The method {self.name} must return a Vector, not {type(vector).__name__}."
            )
        return replace(vector, method=self.name, residual_norm=pairs.residual_norm, **about)
