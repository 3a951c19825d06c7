"""Edits as data, so that rows with different edits can share one forward pass.

Each kind of edit has a table of values, and each token of the pass takes one entry of that table.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.kernels.transfer import upload
from reasonscope.backend.model import ModelCard
from reasonscope.backend.model.anatomy import Heads
from reasonscope.backend.rows import Edit, Site
from reasonscope.errors import UserError

# For each operation, the value with which it changes nothing.
_NEUTRAL = {"ablate": 0.0, "add": 0.0, "set": torch.nan}


class Kind(NamedTuple):
    """The edits that share a table. `nth` counts a row's edits with the same site and operation."""

    site: Site
    op: str
    nth: int


class Table(NamedTuple):
    """The values of one kind of edit, and which of them each token takes."""

    values: Tensor  # [entry, width], in float32; entry 0 changes nothing
    entries: Tensor  # [token]


class Stretch(NamedTuple):
    """Consecutive tokens of a pass that belong to one row."""

    edits: Sequence[Edit]
    position: int  # of the first token, counted from the start of the reply
    length: int


def site_width(card: ModelCard, site: Site, head: int | None = None) -> int:
    """How many numbers a token has at a site, or in one head of it."""
    if head is not None:
        return heads_at(card, site).width
    return math.prod(heads_at(card, site)) if site[0] == "z" else card.d_model


def heads_at(card: ModelCard, site: Site) -> Heads:
    """The number and width of the heads at a site "z". A block without attention is refused."""
    if heads := card.heads[site[1]]:
        return heads
    others = ", ".join(str(layer) for layer, each in enumerate(card.heads) if each)
    fix = f"choose one of the layers {others}" if others else "use the residual stream"
    raise UserError(f"Layer {site[1]} of {card.name} has no attention heads to use: {fix}.")


def neutral(card: ModelCard, kind: Kind, n_entries: int, device: torch.device) -> Tensor:
    """A table's values, [entry, width], with every entry set to change nothing."""
    return torch.full((n_entries, site_width(card, kind.site)), _NEUTRAL[kind.op], device=device)


def kinds_of(edits: Iterable[Edit]) -> Iterator[tuple[Kind, Edit]]:
    """Each of one row's edits, with the kind of table that it belongs in."""
    seen: Counter[tuple[Site, str]] = Counter()
    for edit in edits:
        yield Kind(edit.site, edit.op, seen[edit.site, edit.op]), edit
        seen[edit.site, edit.op] += 1


def tabulate(
    card: ModelCard, stretches: Sequence[Stretch], n_tokens: int, device: torch.device
) -> dict[Kind, Table]:
    """The tables for a pass of `n_tokens`, whose first tokens are these stretches end to end.

    A value that many rows use is sent to the device once.
    """
    entries: dict[Kind, np.ndarray] = defaultdict(lambda: np.zeros(n_tokens, np.int64))
    sizes: dict[Kind, int] = defaultdict(lambda: 1)
    placed: dict[tuple[Kind, int, int | None], tuple[int, Tensor]] = {}
    # An arm's rows have the same edits, so those that also have one shape are entered together.
    alike: dict[tuple[tuple[Edit, ...], int, int], list[int]] = defaultdict(list)
    token = 0
    for edits, position, length in stretches:
        alike[tuple(edits), position, length].append(token)
        token += length
    for (edits, position, length), firsts in alike.items():
        for kind, edit in kinds_of(edits):
            start = max(position, edit.at.start)
            stop = min(position + length, edit.at.stop if edit.at.stop is not None else 2**30)
            if start >= stop:
                continue
            key = (kind, id(edit.value), edit.head)
            if key not in placed:
                placed[key] = (sizes[kind], torch.atleast_2d(edit.value))
                sizes[kind] += len(placed[key][1])
            offsets = np.arange(start, stop) - edit.at.start if edit.value.ndim == 2 else 0
            here = np.array(firsts)[:, None] + np.arange(start - position, stop - position)
            entries[kind][here] = placed[key][0] + offsets

    values = {kind: neutral(card, kind, size, device) for kind, size in sizes.items()}
    for (kind, _, head), (entry, value) in placed.items():
        column = (head or 0) * value.shape[1]
        part = values[kind][entry : entry + len(value), column : column + value.shape[1]]
        part.copy_(upload(value, device))
        if kind.op == "ablate":
            # Scaled first, as the squares of very small or large values do not fit float32.
            largest = part.abs().amax(-1, keepdim=True)
            part /= largest.where(largest > 0, 1)
            part /= part.norm(dim=-1, keepdim=True).clamp_min(1e-30)
    return {kind: Table(values[kind], upload(entries[kind], device)) for kind in values}


def by_site(tables: Mapping[Kind, Table]) -> dict[Site, list[tuple[str, Table]]]:
    """Each site's operations with their tables, in the order in which they act."""
    grouped = defaultdict(list)
    for kind in sorted(tables):  # the operations' names sort in the order in which they act
        grouped[kind.site].append((kind.op, tables[kind]))
    return grouped


def apply(x: Tensor, op: str, table: Table) -> Tensor:
    """An edited copy of x, [token, width], in which each token has taken its table entry."""
    value = table.values.index_select(0, table.entries)
    if op == "add":
        return (x + value).to(x.dtype)
    if op == "ablate":
        return (x - (x * value).sum(-1, keepdim=True) * value).to(x.dtype)
    return torch.where(value.isnan(), x, value.to(x.dtype))
