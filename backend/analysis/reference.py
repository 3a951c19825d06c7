"""The same rows and patches through TransformerLens, to check the engine against."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reasonscope.backend.analysis.patching import Cell, Metric
from reasonscope.backend.engine.stack import cap_logits
from reasonscope.backend.model import sharing_weights
from reasonscope.backend.model.anatomy import anatomy_of
from reasonscope.backend.rows import GENERATED, Edit, Row, Span
from reasonscope.errors import UserError

Hook = tuple[str, Callable[..., Tensor | None]]


class Reference:
    """Runs every layer at every position, with no cache. Rows may add to or ablate "resid"."""

    def __init__(self, network: Any) -> None:
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        # The bridge rebuilds modules in place, so it gets its own, over the same weights.
        own = sharing_weights(network)
        self.device, self._dtype, self._anatomy = network.device, network.dtype, anatomy_of(network)
        family, tokens = network.config.model_type, torch.arange(3, 9, device=self.device)[None]
        # MiniCPM3 has already applied its scale to the unembedding's input.
        self._logit_scale = 1 if family == "minicpm3" else self._anatomy.logit_scale
        try:
            bridge = build_bridge_from_module(own, type(own).__name__, hf_config=own.config)
            with torch.no_grad():
                logits, seen = bridge.eval().run_with_cache(tokens)
        except Exception as error:  # a family that it does not know may fail in any way
            raise _lacks(family, str(error).partition("\n")[0][:100].rstrip(".")) from error
        self.bridge, self._shapes = bridge, {name: x.shape[2:] for name, x in seen.items()}
        if not self.has(Cell(("resid", 0))):
            raise _lacks(family, "it has no hook on the residual stream")
        if network.dtype == torch.float32:  # in half precision, rounding alone sets them apart
            with torch.no_grad():
                theirs = network(tokens, use_cache=False).logits
            if (logits - theirs).abs().max() > 1e-3 * theirs.abs().max():
                raise _lacks(family, "its logits differ from transformers' own")

    def has(self, cell: Cell) -> bool:
        """Whether TransformerLens has a hook at this cell, with the model's own heads."""
        shape = self._shapes.get(_hook_name(cell))
        if cell.head is None:
            return shape is not None
        return shape == self._anatomy.heads[cell.site[1]]

    def logits(self, row: Row) -> Tensor:
        """A row's logits, [pos, vocab], for the prompt and then the reply."""
        return self._run(row, [])[0].float().cpu()

    def unembed(self, final: Tensor) -> Tensor:
        """The unembedding's input, [..., d_model], to logits. It is a metric for `patch`."""
        logits = self._anatomy.unembedding(final.to(self._dtype)) * self._logit_scale
        return cap_logits(logits, self._anatomy.logit_cap)

    def patch(
        self,
        target: Row,
        donor: Row,
        cells: Sequence[Sequence[Cell]],
        metric: Metric,
        at: Span = GENERATED,
        batch: int = 1,
    ) -> Tensor:
        """As `patching.patch`. A whole "z" is patched as the attention output."""
        donated: dict[str, Tensor] = {}
        finals: list[Tensor] = []

        def record(x: Tensor, hook: Any, name: str) -> None:
            donated[name] = x[0, _slice(at, donor)].clone()

        def put(x: Tensor, hook: Any, n: int, cell: Cell) -> Tensor:
            heads = slice(None) if cell.head is None else cell.head
            x[n, _slice(at, target), heads] = donated[_hook_name(cell)][:, heads]
            return x

        names = {_hook_name(cell) for together in cells for cell in together}
        self._run(donor, [(name, partial(record, name=name)) for name in names], logits_to_keep=1)
        for start in range(0, len(cells), batch):
            entries = cells[start : start + batch]
            hooks: list[Hook] = [
                (_hook_name(cell), partial(put, n=n, cell=cell))
                for n, together in enumerate(entries)
                for cell in together
            ]
            hooks.append(
                ("unembed.hook_in", lambda x, hook: finals.append(x[:, -1].float().clone()))
            )
            self._run(target, hooks, len(entries), logits_to_keep=1)
        return metric(torch.cat(finals)).cpu()

    @torch.no_grad()
    def _run(self, row: Row, hooks: list[Hook], copies: int = 1, **options: int) -> Tensor:
        def steer(x: Tensor, hook: Any, edit: Edit) -> Tensor:
            value, here = edit.value.to(x.device), x[:, _slice(edit.at, row)]
            if edit.op == "ablate":
                value = -(here.float() @ value)[..., None] * value / value.dot(value)
            here += value
            return x

        edits = sorted(row.edits, key=lambda edit: edit.op != "ablate")
        steering = [(_hook_name(Cell(edit.site)), partial(steer, edit=edit)) for edit in edits]
        tokens = torch.tensor([[*row.prompt, *row.reply]] * copies, device=self.device)
        return self.bridge.run_with_hooks(tokens, fwd_hooks=steering + hooks, **options)


def _lacks(family: str, cause: str) -> UserError:
    return UserError(
        f"TransformerLens cannot run a {family} model ({cause}), so there is nothing to compare "
        "with. Studies do not need it."
    )


def _hook_name(cell: Cell) -> str:
    (kind, layer), head = cell
    attention = "hook_attn_out" if head is None else "attn.hook_z"
    return f"blocks.{layer}.{'hook_resid_post' if kind == 'resid' else attention}"


def _slice(at: Span, row: Row) -> slice:
    origin = len(row.prompt)
    return slice(max(0, origin + at.start), None if at.stop is None else origin + at.stop)
