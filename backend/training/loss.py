"""The one loss that every objective is a case of: ranked pairs of replies, and weighted replies."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


class Labels(NamedTuple):
    """What each vector is to do with a batch's replies. Every first axis is the vector.

    A pair's margin is its better reply's score minus its worse one's, each less its `baseline`.
    Whatever `traits` explain of the margins is taken out, and the rest is multiplied by `scale`.
    """

    pairs: Tensor  # [vector, better or worse, pair]
    weights: Tensor  # [vector, pair]
    traits: Tensor  # [vector, pair, axis], with orthonormal or zero columns
    scale: Tensor  # [vector, 1]
    baseline: Tensor  # [vector, reply]
    likelihood: Tensor  # [vector, reply]: the weight of each reply's own score

    @classmethod
    def of(
        cls,
        likelihood: ArrayLike,
        pairs: Sequence[tuple[int, int]] = (),
        weights: ArrayLike = 1.0,
        traits: ArrayLike | None = None,
        scale: float = 1.0,
        baseline: ArrayLike = 0.0,
    ) -> Self:
        """The labels of one vector. `traits` is [reply, trait]: what a preference could favour."""
        own = np.asarray(likelihood)
        indices = np.array(pairs, np.int64).reshape(-1, 2).T
        has = np.zeros((len(own), 0)) if traits is None else np.asarray(traits, float)
        axes, spread, _ = np.linalg.svd(has[indices[0]] - has[indices[1]], full_matrices=False)
        floats = (
            np.broadcast_to(weights, len(pairs)),
            axes * (spread > 1e-8),
            [scale],
            np.broadcast_to(baseline, len(own)),
            own,
        )
        arrays = indices, *(np.array(each, np.float32) for each in floats)
        return cls(*(torch.from_numpy(each)[None] for each in arrays))

    def select(self, vectors: Tensor | slice) -> "Labels":
        """The labels of some of the vectors."""
        return Labels(*(each[vectors] for each in self))

    def margins(self, scores: Tensor) -> Tensor:
        """From scores, [vector, reply], to [vector, pair]."""
        better, worse = ((scores - self.baseline).gather(1, each) for each in self.pairs.unbind(1))
        margins = (better - worse)[..., None]
        # Sums stand in for products here, which a GPU may be allowed to round to 10 bits.
        explained = (self.traits * (self.traits * margins).sum(1, keepdim=True)).sum(2)
        return (better - worse - explained) * self.scale

    def ranking_loss(self, scores: Tensor) -> Tensor:
        """The weighted sum of the pairs' logistic losses: [vector]."""
        return (self.weights * torch.nn.functional.softplus(-self.margins(scores))).sum(1)

    def loss(self, scores: Tensor) -> Tensor:
        """The whole loss, [vector]. It is a sum, as a mean's gradients would vanish in float16."""
        return self.ranking_loss(scores) - (self.likelihood * scores).sum(1)

    @torch.enable_grad()
    def linear(self, scores: Tensor) -> "Labels":
        """Labels without pairs that give the same gradient at these scores."""
        scores = scores.detach().requires_grad_()
        [slope] = torch.autograd.grad(self.loss(scores).sum(), scores)
        none = {"pairs": self.pairs[..., :0], "weights": self.weights[:, :0]}
        return self._replace(likelihood=-slope, traits=self.traits[:, :0], **none)


def stack(labels: Sequence[Labels], device: torch.device) -> Labels:
    """Several vectors' labels for the same replies, as one on the device."""
    return Labels(*(torch.cat(each).to(device) for each in zip(*labels, strict=True)))
