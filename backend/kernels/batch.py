"""The layout of one forward pass: tokens of many rows end to end, and what each attends to.

A token attends to two segments of the cache: its row's prefix, then the row's own tokens. Tokens
that read the same segment form a tile, so a prompt is read once for all of its arms.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from reasonscope.backend.engine.cache import Prefix

Array = TypeVar("Array", np.ndarray, Tensor)

# A tile's columns: its first token and token count, then for the prefix and for the own segment a
# place in `pages` and a length. A shared tile may hold many rows, and has no own segment.
TILE_WIDTH = 6
# With so few rows decoding, each reads its prompt itself, which is cheaper than a second launch.
FEW_ROWS = 16


class Tiling(NamedTuple):
    """How the attention kernel takes a batch."""

    tokens: int  # the most in a tile
    decoding: bool  # each row has one token
    fused: bool  # each row's own tiles read its prefix too, so shared tiles are not used


class Piece(NamedTuple):
    """`length` tokens of one row, from index `start` of its own segment."""

    prefix: "Prefix | None"
    pages: np.ndarray
    start: int
    length: int


class Batch(NamedTuple, Generic[Array]):
    """Where a pass's tokens are and what they read, on the host or on the device."""

    positions: Array  # [token]
    cells: Array  # [token]: where its key and value go
    shared_tiles: Array  # [tile, TILE_WIDTH]
    own_tiles: Array  # [tile, TILE_WIDTH]
    pages: Array  # the page tables of all segments, end to end


def spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths laid end to end: each element's run, and its index within it."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) - _starts(counts)[run]


def lay_out(pieces: Sequence[Piece], page: int, tile_tokens: int) -> Batch[np.ndarray]:
    """The Batch for some pieces, with `page` cells in a page and at most `tile_tokens` in a tile.

    Pieces with the same prefix share tiles only if they are next to each other.
    """
    prefixes, tables, own_starts, own_counts = zip(*pieces, strict=True)
    start, count = np.array(own_starts), np.array(own_counts)
    base = np.array([len(prefix.tokens) if prefix else 0 for prefix in prefixes])
    leaders = [i for i, p in enumerate(prefixes) if i == 0 or p is not prefixes[i - 1]]
    group = np.searchsorted(leaders, np.arange(len(pieces)), "right") - 1
    tables += tuple(prefixes[i].pages if prefixes[i] else tables[0][:0] for i in leaders)
    table = _starts(np.array([len(pages) for pages in tables]))
    pages = np.concatenate(tables)

    piece, index = spread(count)
    own_index = start[piece] + index
    cells = pages[table[piece] + own_index // page] * page + own_index % page

    prefix = np.column_stack([table[len(pieces) + group], base])  # [piece, (place, length)]
    _, first, size = _cut(np.add.reduceat(count, leaders), tile_tokens)
    shared = np.column_stack([first, size, prefix[piece[first]], np.zeros((len(first), 2), int)])
    owner, first, size = _cut(count, tile_tokens)
    own = np.column_stack([first, size, prefix[owner], table[owner], own_index[first] + size])
    return Batch(base[piece] + own_index, cells, shared, own, pages)


def _starts(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts) - counts


def _cut(counts: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut runs into tiles: each tile's run, first token and size."""
    run, nth = spread(-(-counts // most))
    return run, _starts(counts)[run] + nth * most, np.minimum(counts[run] - nth * most, most)
