"""Reading activations as rows run. Values stay on the device until they are taken."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.engine.jobs import Job
from reasonscope.backend.kernels.batch import spread
from reasonscope.backend.kernels.transfer import upload
from reasonscope.backend.model.devices import turn
from reasonscope.backend.rows import Row, Site, Tap, Ticket

_MOST_TOKENS = 1024  # in one update, since a tap may widen each to a vocabulary or an SAE

Transform = Callable[[Tensor], Tensor]  # [token, width] to [token, ...]


def locate(spans: Sequence[tuple[Job, int, int]]) -> dict[Ticket, np.ndarray]:
    """The tokens of a pass that each ticket's taps read, as an array [3, token].

    Its rows hold each token's index in the pass, its row in the ticket and its position. A span is
    a job, its first position in the pass and its length there.
    """
    wanted, token = defaultdict(list), 0
    for job, position, length in spans:
        read = job.row.read
        start = max(position, read.start)
        stop = position + length if read.stop is None else min(position + length, read.stop)
        if job.ticket.taps and not job.ended and start < stop:
            wanted[job.ticket].append((token + start - position, job.index, start, stop - start))
        token += length
    located = {}
    for ticket, ranges in wanted.items():
        firsts, rows, starts, lengths = np.array(ranges).T
        span, step = spread(lengths)
        located[ticket] = np.stack([firsts[span] + step, rows[span], starts[span] + step])
    return located


def feed(taps: Sequence[Tap], columns: np.ndarray, seen: Mapping[Site, Tensor]) -> None:
    """Show a ticket's taps the part of a pass that `locate` found for it."""
    for tokens, row, pos in torch.from_numpy(columns).split(_MOST_TOKENS, dim=1):
        tokens = upload(tokens, seen[taps[0].site].device)
        for tap in taps:
            tap.update(seen[tap.site].index_select(0, tokens), row, pos)


class Mean:
    """A tap that keeps each row's mean of `fn(x)` over the positions read, summed in float32."""

    def __init__(self, site: Site, fn: Transform | None = None) -> None:
        self.site, self._fn = site, fn

    def open(self, rows: Sequence[Row]) -> None:
        self._counts = torch.zeros(len(rows))
        self._sums: Tensor | None = None  # [row, ...]

    def update(self, x: Tensor, row: Tensor, pos: Tensor) -> None:
        values = (self._fn(x) if self._fn else x).float()
        if self._sums is None:
            self._sums = values.new_zeros(len(self._counts), *values.shape[1:])
        self._sums = self._sums.to(x.device).index_add_(0, upload(row, x.device), values)
        self._counts.index_add_(0, row, torch.ones(len(row)))

    def clear(self, row: int) -> None:
        self._counts[row] = 0
        if self._sums is not None:
            self._sums[row] = 0

    def take(self, row: int) -> Tensor | None:
        """A row's mean, on the CPU. It is None if the row had no position to read."""
        if self._sums is None or not self._counts[row]:
            return None
        with turn(self._sums.device):
            self._sums = self._sums.cpu()  # all rows in one copy
        return self._sums[row] / self._counts[row]


class Groups:
    """Sets of positions, of which each row may have several, numbered in the order given."""

    def __init__(self, by_row: Sequence[Sequence[Sequence[int]]]) -> None:
        groups = [(row, np.asarray(each)) for row, own in enumerate(by_row) for each in own]
        self.rows = torch.tensor([row for row, _ in groups])
        self.sizes = torch.tensor([len(each) for _, each in groups])
        keys = np.concatenate([self._key(row, each) for row, each in groups])
        order = keys.argsort(kind="stable")
        self._keys, self._groups = keys[order], spread(self.sizes.numpy())[0][order]

    @staticmethod
    def _key(row: int | np.ndarray, pos: np.ndarray) -> np.ndarray:
        return row * 2**32 + pos.astype(np.int64)

    def find(self, row: Tensor, pos: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each time that a group holds one of these tokens: its index among them, the group,
        and a serial number that is the same in every pass."""
        keys = self._key(row.numpy(), pos.numpy())
        first = self._keys.searchsorted(keys)
        token, step = spread(self._keys.searchsorted(keys, "right") - first)
        return token, self._groups[first[token] + step], first[token] + step


class GroupMeans:
    """A tap that keeps each group's mean in float32, and the norm of every `stride`-th token."""

    def __init__(self, site: Site, groups: Groups, stride: int = 1) -> None:
        self.site, self._groups, self._stride = site, groups, stride

    def open(self, rows: Sequence[Row]) -> None:
        self._sums = self._norms = torch.empty(0)

    def update(self, x: Tensor, row: Tensor, pos: Tensor) -> None:
        if not len(self._sums):
            sizes = self._groups.sizes
            self._sums = x.new_zeros(len(sizes), x.shape[1], dtype=torch.float32)
            self._norms = self._sums.new_zeros(-(-int(sizes.sum()) // self._stride) + 1)
        token, group, serial = self._groups.find(row, pos)
        slot = np.where(serial % self._stride, len(self._norms) - 1, serial // self._stride)
        sent = upload(np.stack([token, group, slot]), x.device)
        values = x.index_select(0, sent[0]).float()
        self._sums.index_add_(0, sent[1], values)
        self._norms[sent[2]] = values.norm(dim=-1)  # the last slot takes those that are not kept

    def clear(self, row: int) -> None:
        if len(self._sums):
            self._sums[self._groups.rows == row] = 0

    def take(self) -> tuple[Tensor, Tensor]:
        """The means, [group, width], and the norms that were kept, both on the CPU."""
        with turn(self._sums.device):
            return self._sums.cpu() / self._groups.sizes[:, None], self._norms[:-1].cpu()


class Keep:
    """A tap that keeps `fn(x)` at every position read.

    Its memory grows with the positions, so let `fn` narrow x, or submit few rows at a time.
    """

    def __init__(self, site: Site, fn: Transform | None = None) -> None:
        self.site, self._fn = site, fn

    def open(self, rows: Sequence[Row]) -> None:
        self._chunks: list[tuple[Tensor, Tensor]] = []  # values, and the row of each
        # A row that ran again counts only its chunks from this one on.
        self._first_chunk = torch.zeros(len(rows), dtype=torch.long)
        self._sorted: dict[torch.device, Sequence[Tensor]] = {}

    def values(self, x: Tensor, row: Tensor, pos: Tensor) -> Tensor:
        """What is kept of an update. A subclass may use the rows and positions too."""
        return self._fn(x) if self._fn else x

    def update(self, x: Tensor, row: Tensor, pos: Tensor) -> None:
        self._chunks.append((self.values(x, row, pos), row))
        self._sorted = {}

    def clear(self, row: int) -> None:
        self._first_chunk[row] = len(self._chunks)
        self._sorted = {}

    def take(self, row: int, device: torch.device | str = "cpu") -> Tensor:
        """A row's values, [pos, ...], in float32 on `device`."""
        device = torch.device(device)
        if not self._chunks:
            return torch.empty(0, device=device)
        if device not in self._sorted:
            with turn(self._chunks[0][0].device):
                self._sorted[device] = self._by_row(device)
        return self._sorted[device][row]

    def _by_row(self, device: torch.device) -> Sequence[Tensor]:
        values, rows = (torch.cat(column) for column in zip(*self._chunks, strict=True))
        chunk = torch.repeat_interleave(torch.tensor([len(each) for _, each in self._chunks]))
        n_rows = len(self._first_chunk)
        rows[chunk < self._first_chunk[rows]] = n_rows  # a spare row that nobody takes
        order = upload(rows.argsort(stable=True), values.device)  # positions arrive in order
        return values[order].to(device).float().split(rows.bincount(minlength=n_rows).tolist())
