"""Activation patching that reruns only what a patch can change: the later positions and layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.taps import Keep
from reasonscope.backend.rows import FINAL, GENERATED, Edit, Row, Site, Span


class Cell(NamedTuple):
    """What to patch: a site, or one head of it."""

    site: Site
    head: int | None = None  # None: the whole site


Metric = Callable[[Tensor], Tensor]  # [patch, d_model] at FINAL, on the device, to [patch, ...]


def patch(
    engine: Engine,
    target: Row,
    donor: Row,
    cells: Sequence[Sequence[Cell]],
    metric: Metric,
    at: Span = GENERATED,
) -> Tensor:
    """The metric at the target's last position, with the donor's activations at `at` put in.

    The cells of one entry are patched together, so an empty entry gives the unpatched target.
    """
    target, donor = replace(target, sampling=None), replace(donor, sampling=None)
    at, last = within(at, target), len(target.reply) - 1
    if within(at, donor) != at or at.start == at.stop:
        raise ValueError("The target and the donor must both have the positions to be patched.")
    rerun = within(Span(min([at.start, *(edit.at.start for edit in target.edits)])), target)
    entries = [_entry(engine, together) for together in cells]
    sites = {cell.site for together in cells for cell in together}
    taps = {site: Keep(site) for site in (*sites, *entries) if site}
    engine.run([replace(target, read=rerun), replace(donor, read=at)], list(taps.values()))
    kept = {site: taps[site].take(0, engine.device).clone() for site in set(entries) if site}
    donated = {site: taps[site].take(1, engine.device).clone() for site in sites}

    del taps  # They hold both rows at every site, which is too much to keep.
    rows = []
    resume = {site: Edit(site, value, "set", rerun) for site, value in kept.items()}
    for together, entry in zip(cells, entries, strict=True):
        edits = [*target.edits, resume[entry]] if entry else list(target.edits)
        for site, head in together:
            value = donated[site]
            if head is not None and (shape := engine.card.heads[site[1]]):
                value = value.unflatten(1, shape)[:, head]
            edits.append(Edit(site, value, "set", at, head))
        rows.append(replace(target, edits=tuple(edits), read=Span(last)))
    tap = Keep(FINAL)
    engine.run(rows, [tap])
    return metric(torch.cat([tap.take(n, engine.device) for n in range(len(rows))])).cpu()


def within(span: Span, row: Row) -> Span:
    """The part of a span that a forced row has. It is empty where they do not meet."""
    stop = len(row.reply) if span.stop is None else min(span.stop, len(row.reply))
    return Span(min(max(span.start, -len(row.prompt)), stop), stop)


def _entry(engine: Engine, cells: Sequence[Cell]) -> Site | None:
    """The highest residual stream from which a run with these patches can resume, if any."""
    below = [layer - (kind == "z") for (kind, layer), _ in cells if kind != "final"]
    layer = min(below, default=engine.card.n_layers - 1)
    return ("resid", layer) if layer >= 0 else None
