"""The KV cache. A cell holds one token's keys and values, and a page is a run of cells.

Prompts that begin alike share pages, and a prompt stays cached until its room is needed.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.kernels.attention import AttentionShape
from reasonscope.backend.kernels.transfer import upload

# Each unused prefix keeps a hidden state outside the pages, so their number needs its own limit.
_MOST_IDLE = 4096

_PageKey = tuple[int, tuple[int, ...]]  # the serial of the page before, and this page's tokens


@dataclass(eq=False)
class Prefix:
    """Unedited tokens that any number of rows attend to."""

    tokens: tuple[int, ...]
    pages: np.ndarray
    serial: int
    computed: int  # how many tokens already have keys and values, or will before they are read
    depth: int = 0  # how many layers have them, or 0 for all
    users: int = 0
    last: Tensor | None = None  # [d_model]: the last token's final hidden state


class Cache:
    """Hands out pages to prefixes and rows. `page` is the number of cells in a page."""

    def __init__(
        self,
        heads: Sequence[AttentionShape],
        n_pages: int,
        page: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.n_pages, self.page, self.n_cells = n_pages, page, n_pages * page
        self._shapes = [(2, layer.n_kv_heads, self.n_cells, layer.width) for layer in heads]
        self._device, self._dtype = device, dtype
        self._layers: list[Tensor] = []
        self._serials = itertools.count()
        self.reset()

    @property
    def layers(self) -> list[Tensor]:
        """A tensor for each layer, [key or value, kv_head, cell, d_head].

        They are allocated in the first forward pass, which is retried if memory runs out.
        """
        if not self._layers:
            self._layers = [
                torch.empty(shape, device=self._device, dtype=self._dtype) for shape in self._shapes
            ]
        return self._layers

    def free(self) -> None:
        """Give the tensors' memory back to the device."""
        self._layers.clear()  # in place, because a failed pass may still hold the list

    def reset(self) -> None:
        """Forget every prefix, and mark all pages as free."""
        self._free = list(range(self.n_pages - 1, -1, -1))
        self._prefixes: dict[tuple[int, tuple[int, ...]], Prefix] = {}  # by depth and tokens
        self._idle: OrderedDict[Prefix, None] = OrderedDict()
        self._known: dict[_PageKey, tuple[int, int]] = {}  # each shared page and its serial
        self._keys: dict[int, _PageKey] = {}
        self._users = np.zeros(self.n_pages, np.int32)  # how many prefixes hold each page

    def pages_for(self, n_tokens: int) -> int:
        """How many pages hold this many tokens."""
        return -(-n_tokens // self.page)

    def reserve(
        self, shared: tuple[int, ...], n_own: int, spare: int, depth: int = 0
    ) -> tuple[Prefix, np.ndarray] | None:
        """Find or add the prefix of `shared` tokens, and take pages for a row's `n_own` tokens.

        Returns the prefix and those pages, or None if room for `spare` tokens would not remain.
        """
        prefix = self._prefixes.get((0, shared)) or self._prefixes.get((depth, shared))
        own = self._take(self.pages_for(n_own), self.pages_for(spare), prefix)
        if own is None:
            return None
        if (prefix := prefix or self._add_prefix(shared, depth)) is None:
            self._free += own.tolist()
            return None
        prefix.users += 1
        self._idle.pop(prefix, None)
        return prefix, own

    def extend(self, own: np.ndarray, n_own: int) -> np.ndarray | None:
        """A row's pages with enough added to hold `n_own` tokens, or None if there is no room."""
        more = self._take(self.pages_for(n_own) - len(own))
        return None if more is None else np.concatenate([own, more])

    def copy(self, copies: Sequence[tuple[np.ndarray, np.ndarray, int]], n_layers: int) -> None:
        """In the lowest layers, copy from some pages to others, as far as a number of tokens."""
        pairs = [[pages[: self.pages_for(n)] for pages in both] for *both, n in copies]
        sources, targets = upload(np.concatenate(pairs, 1, dtype=np.int64), self._device)
        for layer in self.layers[:n_layers]:
            pages = layer.view(*layer.shape[:2], self.n_pages, -1)
            pages.index_copy_(2, targets, pages.index_select(2, sources))

    def release(self, prefix: Prefix, own: np.ndarray) -> None:
        """Free a row's own pages. Its prefix stays cached for later rows."""
        self._free += own.tolist()
        prefix.users -= 1
        if not prefix.users:
            self._idle[prefix] = None
            if len(self._idle) > _MOST_IDLE:
                self._evict(next(iter(self._idle)))

    def _add_prefix(self, tokens: tuple[int, ...], depth: int) -> Prefix | None:
        # The last page is never shared, because its last token must be run to give `last`.
        whole = [tokens[i - self.page : i] for i in range(self.page, len(tokens), self.page)]
        found, serial = [], -1 - depth  # so only prefixes of one depth share pages
        for chunk in whole:
            if (serial, chunk) not in self._known:
                break
            page, serial = self._known[serial, chunk]
            found.append(page)
        reused = np.array(found, np.int32)
        self._users[reused] += 1
        fresh = self._take(self.pages_for(len(tokens)) - len(found))
        if fresh is None:
            self._drop(reused)
            return None
        self._users[fresh] = 1
        for page, chunk in zip(fresh.tolist(), whole[len(found) :], strict=False):
            self._keys[page] = key = (serial, chunk)
            serial = next(self._serials)
            self._known[key] = (page, serial)
        pages = np.concatenate([reused, fresh])
        prefix = Prefix(
            tokens, pages, next(self._serials), computed=len(found) * self.page, depth=depth
        )
        self._prefixes[depth, tokens] = prefix
        return prefix

    def _take(self, count: int, spare: int = 0, keep: Prefix | None = None) -> np.ndarray | None:
        while len(self._free) < count + spare:
            oldest = next((prefix for prefix in self._idle if prefix is not keep), None)
            if oldest is None:
                return None
            self._evict(oldest)
        taken = self._free[: -count - 1 : -1]
        del self._free[len(self._free) - count :]
        return np.array(taken, np.int32)

    def _evict(self, prefix: Prefix) -> None:
        del self._idle[prefix], self._prefixes[prefix.depth, prefix.tokens]
        self._drop(prefix.pages)

    def _drop(self, pages: np.ndarray) -> None:
        self._users[pages] -= 1
        for page in pages[self._users[pages] == 0].tolist():
            self._free.append(page)
            if page in self._keys:
                del self._known[self._keys.pop(page)]
