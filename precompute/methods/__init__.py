"""The ways to make a vector from pairs of activations. Each is a file that registers itself."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from reasonscope.errors import UserError
from reasonscope.registry import Registry
from reasonscope.vectors import Floats, Vector

if TYPE_CHECKING:
    import torch

    from reasonscope.backend.engine import Engine
    from reasonscope.backend.sae import Sae


@dataclass(frozen=True)
class Pairs:
    """One layer's pooled activations on the two sides of a contrast."""

    positive: Floats  # [pair, d_model]
    negative: Floats  # [pair, d_model]; two lists of texts may differ in length
    layer: int
    residual_norm: float  # the median over the tokens that were pooled
    rows: NDArray[np.int_] | None = None  # [example]: a table's row may give several pairs

    @property
    def x(self) -> Floats:
        """Both sides, [example, d_model]."""
        return np.concatenate([self.positive, self.negative])

    @property
    def y(self) -> Floats:
        """For each example of `x`, 1 if it is positive and 0 if not."""
        return np.repeat(np.array([1, 0], np.float32), [len(self.positive), len(self.negative)])

    @property
    def groups(self) -> NDArray[np.int_]:
        """For each example of `x`, a number from 0 that it shares with those from the same row."""
        if self.rows is None:
            return np.concatenate([np.arange(len(self.positive)), np.arange(len(self.negative))])
        return np.unique(self.rows, return_inverse=True)[1]

    def examples(self, kept: NDArray[np.bool_]) -> Self:
        """The examples that a mask over those of `x` selects."""
        first, second = np.split(kept, [len(self.positive)])
        positive, negative = self.positive[first], self.negative[second]
        return replace(self, positive=positive, negative=negative, rows=self.groups[kept])

    def only(self, kept: NDArray[Any]) -> Self:
        """The pairs that a mask or some indices select."""
        rows = None if self.rows is None else self.rows.reshape(2, -1)[:, kept].ravel()
        return replace(self, positive=self.positive[kept], negative=self.negative[kept], rows=rows)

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


# A method takes `(pairs, model)`. Further parameters take the study's settings of the same names,
# and one called `sae` takes the study's SAE for the pairs' layer. A method whose first parameter is
# called `outputs` gets a list instead: the attention heads' outputs at each of the vector's layers.
Method = Callable[..., Vector]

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

    @property
    def site(self) -> Literal["resid", "z"]:
        """What the method reads: "z" if its first parameter is called `outputs`."""
        first = next(iter(inspect.signature(self.method).parameters), None)
        return "z" if first == "outputs" else "resid"

    @property
    def needs_sae(self) -> bool:
        """Whether the method must be given an SAE."""
        return "sae" in inspect.signature(self.method).parameters

    def __call__(self, pairs: Pairs, model: Model, **about: Any) -> Vector:
        """The method's vector, scaled by the pairs' norm. `about` sets its name, role and so on."""
        return replace(self._fit(pairs, model), residual_norm=pairs.residual_norm, **about)

    def across(self, layers: Sequence[Pairs], model: Model, saes: Mapping[int, "Sae"]) -> Vector:
        """One vector, not yet scaled, from the pairs at each of its layers and any SAEs there."""
        if self.site == "z":
            return self._fit(layers, model)
        vectors = [
            self._fit(pairs, model, **({"sae": saes[pairs.layer]} if self.needs_sae else {}))
            for pairs in layers
        ]
        weights = {layer: w for vector in vectors for layer, w in vector.weights.items()}
        details = "; ".join(vector.details for vector in vectors if vector.details) or None
        bias = vectors[0].bias if len(vectors) == 1 else None
        return replace(vectors[0], weights=weights, details=details, bias=bias)

    def _fit(self, pairs: Pairs | Sequence[Pairs], model: Model, **more: Any) -> Vector:
        vector = self.method(pairs, model, **self.settings, **more)
        if not isinstance(vector, Vector):
            raise UserError(
                f"The method {self.name} must return a Vector, not {type(vector).__name__}."
            )
        return replace(vector, method=self.name)
