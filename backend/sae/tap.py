"""SAE statistics pooled on the device, in memory that does not grow with rows or tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from reasonscope.backend.kernels.transfer import upload
from reasonscope.backend.rows import Row
from reasonscope.backend.sae import Sae


@dataclass(frozen=True)
class Totals:
    """Sums over the tokens of each group of rows. Totals of separate batches add."""

    tokens: Tensor  # [group]
    active: Tensor  # [group]
    error: Tensor  # [group], squared
    x: Tensor  # [group, d_model]
    x_squared: Tensor  # [group, d_model]
    z: Tensor  # [group, feature]
    z_squared: Tensor  # [group, feature]

    def __add__(self, other: Self) -> Self:
        return type(self)(**{key: value + vars(other)[key] for key, value in vars(self).items()})

    def of(self, *groups: int) -> Self:
        """The sum of these groups, without the group axis."""
        return type(self)(**{key: value[list(groups)].sum(0) for key, value in vars(self).items()})

    @property
    def _count(self) -> Tensor:
        return self.tokens.clamp(min=1)[..., None]

    @property
    def mean(self) -> Tensor:
        """Each feature's mean activation, [group, feature]."""
        return self.z / self._count

    @property
    def mean_square(self) -> Tensor:
        """Each feature's mean squared activation, [group, feature]."""
        return self.z_squared / self._count

    @property
    def active_per_token(self) -> Tensor:
        """How many features fire on the average token, [group]."""
        return self.active / self.tokens

    @property
    def explained_variance(self) -> Tensor:
        """The share of the residuals' variance that the SAE rebuilds, [group]."""
        variance = (self.x_squared - self.x.square() / self._count).sum(-1)
        return 1 - self.error / variance


class FeatureTap:
    """Sums features over each group of rows, and finds the token at which each peaks.

    `groups` gives each row's group. An update never waits for the device.
    """

    def __init__(self, sae: Sae, groups: Sequence[int], n_groups: int) -> None:
        self.sae, self.site = sae, sae.site
        self._group = torch.tensor(groups)
        self._n_groups = n_groups
        width, d_model = sae.module.W_dec.shape
        device = sae.module.device
        shapes = [(), (), (), (d_model,), (d_model,), (width,), (width,)]
        self._sums = [torch.zeros(n_groups, *shape, device=device) for shape in shapes]
        self._peak = torch.zeros(width, device=device)
        self._place = torch.zeros(width, 2, dtype=torch.long, device=device)

    def open(self, rows: Sequence[Row]) -> None:
        """Begin to count these rows."""
        # Counting starts after a prompt's first token, whose norm dwarfs all others.
        self._counted_to = torch.tensor([-len(row.prompt) for row in rows])

    def clear(self, row: int) -> None:
        """A row that runs again repeats itself, so `update` skips what it has counted."""

    def update(self, x: Tensor, row: Tensor, pos: Tensor) -> None:
        """Count the residuals x, [token, d_model], of the given rows and positions."""
        new = pos > self._counted_to[row]
        member = (self._group[row] == torch.arange(self._n_groups)[:, None]) & new
        member = upload(member.float(), x.device)  # [group, token]
        places = upload(torch.stack([row, pos], 1), x.device)

        z, error = self.sae.encode_with_error(x)
        x, z = x.float(), z.float()
        if not new.all():
            z = z * member.sum(0)[:, None]
        active = torch.linalg.vector_norm(z, 0, dim=-1)
        terms = torch.ones_like(error), active, error, x, x.square(), z, z.square()
        sums = [total + member @ term for total, term in zip(self._sums, terms, strict=True)]
        peak, token = z.max(0)
        place = torch.where((peak > self._peak)[:, None], places[token], self._place)
        # The state changes last, so that running out of memory leaves nothing half counted.
        self._sums, self._peak, self._place = sums, peak.maximum(self._peak), place
        self._counted_to.scatter_reduce_(0, row, pos, "amax")

    def totals(self) -> Totals:
        """The sums so far, in float64 on the CPU."""
        return Totals(*(total.cpu().double() for total in self._sums))

    def peaks(self) -> tuple[Tensor, Tensor]:
        """Each feature's largest activation, [feature], and its row and position, [feature, 2]."""
        return self._peak.cpu(), self._place.cpu()
