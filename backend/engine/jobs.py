"""A submitted row: checked, split into its shared and own tokens, and tracked until it ends."""

from collections.abc import Sequence

import numpy as np

from reasonscope.backend.engine.cache import Prefix
from reasonscope.backend.engine.edits import heads_at, site_width
from reasonscope.backend.model import ModelCard
from reasonscope.backend.rows import FINAL, Edit, Row, Sampling, Site, Tap, Ticket
from reasonscope.errors import UserError

_FORCED = Sampling(max_tokens=0)
_LEAST_STEM = 8  # tokens; a shorter one is run again in less time than a further pass takes


class Job:
    """One row of a ticket, and the tokens that it has sampled so far.

    Its given tokens are `shared` up to the first that an edit or a tap touches, so that other rows
    can reuse their KV cache. The rest are its `own`. `room` is the most tokens that it runs beyond
    the shared ones. Its lowest `unedited_layers` compute the same as those of any other row with
    its tokens, and none of them but the last is read. If it only reads the lowest `depth` layers,
    its prefix stops there too; otherwise `depth` is 0. The first `stem` of its own tokens are
    edited but not read, so their keys and values can be copied from a row with the same edits.
    """

    # The fast engine sets these when it admits the job.
    prefix: Prefix
    pages: np.ndarray
    slot: int
    launched: int  # tokens asked of the device, which runs a step ahead of `tokens`

    def __init__(self, card: ModelCard, ticket: Ticket, index: int) -> None:
        self.ticket, self.index = ticket, index
        self.row = row = ticket.rows[index]
        self.sampling = row.sampling or _FORCED
        self.stop = card.stop_tokens if self.sampling.stop is None else self.sampling.stop
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.ended = False

        # This runs for every row, so it is kept to plain loops.
        start, lowest_read = len(row.reply), card.n_layers - 1.0
        for tap in ticket.taps:
            start, lowest_read = (
                min(start, row.read.start),
                min(lowest_read, _depth(card, tap.site)),
            )
        lowest, setting = lowest_read, []
        for edit in row.edits:
            start, lowest = min(start, edit.at.start), min(lowest, _depth(card, edit.site))
            if edit.op == "set" and edit.site[0] == "resid" and edit.site[1] <= lowest_read:
                setting.append(edit)

        given, split = (*row.prompt, *row.reply), max(0, len(row.prompt) + start)
        self.shared, self.own = given[:split], given[split:]
        self.position = split - len(row.prompt)  # of the first own token
        self.room = len(self.own) + max(0, self.sampling.max_tokens - 1)

        self.first_layer = self.unedited_layers = self.depth = self.stem = 0
        if ticket.taps and not self.sampling.max_tokens:
            # If an edit replaces the residual stream at every own token, no earlier layer runs.
            for edit in setting:
                stop = len(row.reply) if edit.at.stop is None else edit.at.stop
                if edit.at.start <= self.position and stop >= len(row.reply):
                    self.first_layer = max(self.first_layer, edit.site[1] + 1)
            if all(tap.site != FINAL for tap in ticket.taps):
                self.depth = 0 if row.edits else 1 + max(tap.site[1] for tap in ticket.taps)
            elif not self.first_layer and self.position + _LEAST_STEM <= row.read.start < len(
                row.reply
            ):
                self.stem = row.read.start - self.position
        if self.own and (ticket.taps or self.sampling.max_tokens) and not self.first_layer:
            self.unedited_layers = int(lowest + 1)


def _depth(card: ModelCard, site: Site) -> float:
    """Orders sites by where a forward pass first reaches what they hold."""
    if site[0] == "kv":
        return -0.5
    return card.n_layers if site == FINAL else site[1] - 0.5 * (site[0] == "z")


def check(card: ModelCard, rows: Sequence[Row], taps: Sequence[Tap]) -> None:
    """Raise an error if any row or tap does not suit the model, before any of them runs."""
    for tap in taps:
        _check_site(card, tap.site)
    n_vocab = card.config.vocab_size
    for tokens in {id(t): t for row in rows for t in (row.prompt, row.reply) if t}.values():
        if min(tokens) < 0 or max(tokens) >= n_vocab:
            raise UserError(f"Token ids must be from 0 to {n_vocab - 1} for {card.name}.")
    for edit in {id(edit): edit for row in rows for edit in row.edits}.values():
        _check_edit(card, edit)
    context = card.context
    for row in rows:
        given, new = (
            len(row.prompt) + len(row.reply),
            row.sampling.max_tokens if row.sampling else 0,
        )
        if not row.prompt:
            raise UserError("A prompt is empty: give it at least one token.")
        if given + new > context:
            raise UserError(
                f"A prompt of {given} tokens and {new} new ones exceed {card.name}'s context of "
                f"{context}: shorten the prompt or ask for fewer new tokens."
            )
        for edit in row.edits:
            stop, n_forced = edit.at.stop, len(row.reply)
            steady = stop is None and edit.at.start <= n_forced and edit.value.ndim == 1
            if new and not steady and (stop is None or stop > n_forced):
                raise ValueError("An edit must apply equally to all sampled tokens, or to none.")
            end = n_forced if stop is None else stop
            if edit.value.ndim == 2 and len(edit.value) != end - edit.at.start:
                raise ValueError("An edit's value needs one row for each position of its span.")


def _check_site(card: ModelCard, site: Site) -> None:
    if not 0 <= site[1] < card.n_layers:
        raise UserError(
            f"{card.name} has no layer {site[1]}: choose one from 0 to {card.n_layers - 1}."
        )
    if site[0] == "z":
        heads_at(card, site)


def _check_edit(card: ModelCard, edit: Edit) -> None:
    _check_site(card, edit.site)
    width = site_width(card, edit.site)
    if edit.head is not None:
        n_heads = heads_at(card, edit.site).number if edit.site[0] == "z" else card.n_heads
        if edit.site[0] != "z" or not 0 <= edit.head < n_heads:
            raise UserError(f'Heads are numbered 0 to {n_heads - 1}, at the site "z".')
        width //= n_heads
    if edit.value.ndim not in (1, 2) or edit.value.shape[-1] != width:
        raise UserError(
            f"A vector has shape {list(edit.value.shape)}, but {card.name} needs width {width}."
        )
    # A value on a GPU came from the model, and reading it would stall the queue.
    if edit.value.is_cpu and not edit.value.isfinite().all():
        raise UserError("A vector holds NaN or infinity: give finite values.")
