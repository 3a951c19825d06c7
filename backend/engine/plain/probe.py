"""On loading, a short row shows that the logits are the model's, and which shortcuts are exact.

Each shortcut is compared with one pass over the row alone. Every block is given that pass's input,
so rounding does not add up with depth, and even in half precision a fault stands out.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reasonscope.backend.engine.plain import caches
from reasonscope.backend.engine.plain.hooks import HookedModel, Visit, evaluating
from reasonscope.backend.engine.plain.reasons import is_quantised
from reasonscope.backend.model.memory import out_of_memory
from reasonscope.backend.rows import FINAL, Site
from reasonscope.errors import UserError

_TEXT = "On Monday, 17 herons stood in the river near the old mill, while Ada counted the fish."
_LENGTH, _PROMPT, _PADDING = 6, 3, 7  # tokens
# Layers of other kinds cut a row into chunks, which padding shifts only once the row is long.
_PADDED_LAYERS = {
    *("full_attention", "sliding_attention", "attention", "linear_attention"),
    *("mamba", "conv", "hybrid", "hybrid_sliding", "moe", "mlp"),
}
# Whether to batch, pad, select and join, with the fastest choice first.
_SHORTCUTS = [
    (True, True, True, True),
    (True, True, True, False),
    (True, True, False, False),
    (True, False, True, False),
    (True, False, False, False),
    (False, False, False, False),
]


@dataclass(frozen=True)
class Abilities:
    """What is exact for a model, and so what the scheduler may do with it."""

    caches: bool  # decode from its cache; otherwise each step runs the whole row again
    batches: bool  # decode several rows at once
    pads: bool  # decode prompts of different lengths together, padded at the start
    selects: bool  # copy or drop rows of its cache
    joins: bool  # add the rows of another cache to it
    row_bytes: int  # what a row's cache takes however short the row is, such as recurrent states
    n_streams: int  # residual streams


def probe(model: HookedModel) -> Abilities:
    """Raises a UserError if hooks cannot run the model rightly at all."""
    with _refusing(model, "a trial pass fails"):
        trial = _Trial(model)
    layers = getattr(model.card.config, "layer_types", None) or ()
    n_streams = trial.expected["resid", 0].shape[1]
    for batches, pads, selects, joins in _SHORTCUTS:
        if pads and not _PADDED_LAYERS.issuperset(layers):
            continue
        if (row_bytes := trial.decode(batches, pads, selects, joins)) is not None:
            return Abilities(True, batches, pads, selects, joins, row_bytes, n_streams)
    return Abilities(False, True, False, False, False, 0, n_streams)


class _Trial:
    """A row's activations in one plain pass, and other ways of computing them."""

    def __init__(self, model: HookedModel) -> None:
        self.model, card = model, model.card
        self.tokens = torch.tensor((card.encode(_TEXT) * _LENGTH)[:_LENGTH], device=model.device)
        # Quantised layers round their inputs too, some of them by the largest in the batch.
        precision = torch.bfloat16 if is_quantised(model.network) else model.network.dtype
        self.tolerance = max(1e-4, 4 * torch.finfo(precision).eps)
        self.sites: list[Site] = [("resid", layer) for layer in range(card.n_layers)]
        self.expected: dict[Site, Tensor] = {}
        with evaluating(model.network):
            logits = model.network(input_ids=self.tokens[None], use_cache=False).logits[0]
        with _refusing(model, "its blocks do not take its tokens as usual"):
            model.read(self.tokens[None], [*self.sites, FINAL], self._record)
        self._check_logits(logits)
        self._check_causal()

    def _record(self, site: Site, x: Tensor) -> Tensor:
        self.expected[site] = x.clone()
        return x

    def _check_logits(self, theirs: Tensor) -> None:
        model, final = self.model, self.expected[FINAL].mean(1)
        if not theirs.isfinite().all() and model.network.dtype == torch.float16:
            raise UserError(
                f'{model.card.name} overflows in float16: set dtype to "bfloat16" or "float32".'
            )
        if not (error := _error(model.logits(final), theirs)) <= self.tolerance:
            raise _refusal(model, f"the logits read through them differ by {error:.1%}")
        last = self.expected[self.sites[-1]]
        if last.shape[1] == 1 and not _error(model.norm(last[:, 0]), final) <= self.tolerance:
            raise _refusal(model, "its blocks' outputs are not its residual stream")

    def _check_causal(self) -> None:
        """Rows are padded at their end to share a pass, which must not change what comes before."""
        padded = torch.cat([self.tokens[:_PROMPT], self.tokens.new_zeros(_PADDING)])
        found: dict[Site, list[Tensor]] = {site: [] for site in self.sites}
        self.model.read(padded[None], self.sites, self._following(found, 0, 0, _PROMPT))
        if not self._agrees(found, 0, _PROMPT):
            raise _refusal(self.model, "later tokens change what it computes for earlier ones")

    def decode(self, batches: bool, pads: bool, selects: bool, joins: bool) -> int | None:
        """Decode the row with these shortcuts. Returns its cache's size, or None if not exact."""
        model, padding = self.model, _PADDING if pads else 0
        prompts = self.tokens[-1].repeat(2 if batches else 1, padding + _PROMPT)
        prompts[0, padding:] = self.tokens[:_PROMPT]
        mask = torch.ones_like(prompts)
        mask[0, :padding] = prompts[0, :padding] = 0
        found: dict[Site, list[Tensor]] = {site: [] for site in self.sites}
        row = 0
        with _tolerating_errors():
            visit = self._following(found, padding, 0, _PROMPT)
            cache = model.extend(prompts, mask, None, self.sites, visit)
            row_bytes = _bytes_in(cache) // len(prompts)
            # A model that keeps state outside its cache would mix up batches that take turns.
            longer = prompts.flip(1).repeat(1, 2)
            other = model.extend(longer, torch.ones_like(longer), None, (), visit)
            if selects:
                order, row = torch.tensor([1, 0, 0], device=model.device), 2
                cache.reorder_cache(order)
                mask = mask[order]
            if joins:
                if not caches.can_join(cache):
                    return None
                caches.join(cache, other, longer.shape[1])
                mask = caches.stacked(mask, torch.ones_like(longer), longer.shape[1])
            for position in range(_PROMPT, _LENGTH):
                mask = torch.nn.functional.pad(mask, (0, 1), value=1)
                tokens = self.tokens[position].repeat(len(mask), 1)
                visit = self._following(found, row, position, 1)
                cache = model.extend(tokens, mask, cache, self.sites, visit)
            if self._agrees(found, 0, _PROMPT) and self._agrees(found, _PROMPT, _LENGTH):
                return row_bytes
        return None

    def _following(
        self, found: dict[Site, list[Tensor]], first: int, position: int, length: int
    ) -> Visit:
        """Keep `length` tokens from index `first`, and go on with the plain pass's instead."""

        def visit(site: Site, x: Tensor) -> Tensor:
            found[site].append(x[first : first + length].clone())
            x = x.clone()
            x[first : first + length] = self.expected[site][position : position + length]
            return x

        return visit

    def _agrees(self, found: dict[Site, list[Tensor]], start: int, stop: int) -> bool:
        return all(
            _error(torch.cat(parts)[start:stop], self.expected[site][start:stop]) <= self.tolerance
            for site, parts in found.items()
        )


@contextlib.contextmanager
def _refusing(model: HookedModel, cause: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or out_of_memory(error):
            raise
        raise _refusal(model, f"{cause} ({error!r:.200})") from error


@contextlib.contextmanager
def _tolerating_errors() -> Iterator[None]:
    """A model that lacks a shortcut may fail in any way when it is tried."""
    try:
        yield
    except Exception as error:
        if out_of_memory(error):
            raise


def _error(ours: Tensor, theirs: Tensor) -> float:
    """The median share of a token's length, as rounding sends the odd one to another expert."""
    ours, theirs = (x.float().cpu().flatten(1) for x in (ours, theirs))
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp_min(1e-30)).median())


def _bytes_in(cache: Any) -> int:
    if isinstance(cache, Tensor):
        return cache.nbytes
    if isinstance(cache, list | tuple):
        return sum(map(_bytes_in, cache))
    parts = cache if isinstance(cache, dict) else getattr(cache, "__dict__", {})
    return 0 if callable(cache) else sum(map(_bytes_in, parts.values()))


def _refusal(model: HookedModel, cause: str) -> UserError:
    return UserError(
        f"{model.card.name} cannot be steered through hooks, because {cause}: choose another model."
    )
