"""Adam for several vectors at once, with a state that can be stored and resumed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_BETAS = 0.9, 0.999


@dataclass
class Adam:
    """Every tensor is [vector, layer, d_model]. Each vector moves as it would alone."""

    weights: Tensor
    step_sizes: Tensor  # 0 at the layers where a vector does not act
    mean: Tensor
    square: Tensor

    @classmethod
    def at_zero(
        cls,
        placements: Sequence[Sequence[int]],
        norms: Mapping[int, float],
        d_model: int,
        learning_rate: float,
    ) -> Self:
        """A vector for each placement, whose steps are about `learning_rate` of the residual norm.

        `norms` has that norm for each layer of the weights. A vector's layers share its step.
        """
        sizes = [[norm * (n in own) / len(own) for n, norm in norms.items()] for own in placements]
        step_sizes = torch.tensor(sizes)[..., None] * learning_rate / math.sqrt(d_model)
        weights, mean, square = torch.zeros(3, *step_sizes.shape[:2], d_model)
        return cls(weights, step_sizes, mean, square)

    def step(self, number: int, gradient: Tensor) -> None:
        """Take the step of this number, counted from 1."""
        first, second = _BETAS
        self.mean.lerp_(gradient, 1 - first)
        self.square.lerp_(gradient.square(), 1 - second)
        spread = (self.square / (1 - second**number)).sqrt_().add_(1e-12)
        self.weights -= self.step_sizes * self.mean / (1 - first**number) / spread
