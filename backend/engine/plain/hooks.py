"""One forward pass of a transformers model, with hooks that last only as long as the pass."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from reasonscope.backend.engine.stack import cap_logits
from reasonscope.backend.model import ModelCard
from reasonscope.backend.model.anatomy import anatomy_of
from reasonscope.backend.model.memory import device_of
from reasonscope.backend.rows import FINAL, Site
from reasonscope.errors import UserError

# Is shown the activations at a site, [row * pos, stream, width], and returns those to go on with.
# Most models have one residual stream, but a few carry several side by side.
Visit = Callable[[Site, Tensor], Tensor]

_CACHE_NAMES = ("past_key_values", "cache_params", "state")


class _AllVisited(Exception):
    """Ends a pass once nothing later in it is needed."""


@contextlib.contextmanager
def evaluating(network: Any, gradients: bool = False) -> Iterator[None]:
    """Meanwhile dropout is off, and so by default are gradients. Each module gets its flag back."""
    training = [module for module in network.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.set_grad_enabled(gradients and torch.is_grad_enabled()):
            yield
    finally:
        for module in training:
            module.training = True


class HookedModel:
    """A model's passes and its logits. It also serves the `Sampler` in place of a `Stack`.

    With `gradients`, autograd can follow its passes.
    """

    def __init__(self, card: ModelCard, network: Any, gradients: bool = False) -> None:
        self._evaluating = functools.partial(evaluating, gradients=gradients)
        self.card, self.network, self.device = card, network, device_of(network)
        self.anatomy = anatomy_of(network)
        self.logit_cap = self.anatomy.logit_cap
        n_vocab = getattr(card.config, "unpadded_vocab_size", None) or card.config.vocab_size
        # The sampler reads only its length and device. The weights may be quantised or on disk.
        self.unembedding = torch.empty(n_vocab, 0, device=self.device)
        self._accepts = inspect.signature(type(network).forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepts), None)
        # accelerate loads offloaded weights for one call at a time.
        self._lock = threading.RLock()

    def unembed(self, final: Tensor) -> Tensor:
        """[..., d_model] at FINAL to [..., vocab], before any cap."""
        x = self._through([*self.anatomy.projections, self.anatomy.unembedding], final)
        x = x[..., : len(self.unembedding)]
        return x if self.anatomy.logit_scale == 1 else x * self.anatomy.logit_scale

    def logits(self, final: Tensor) -> Tensor:
        """[..., d_model] at FINAL to the model's own logits, [..., vocab] in float32."""
        return cap_logits(self.unembed(final), self.logit_cap)

    def norm(self, resid: Tensor) -> Tensor:
        """The final norm of a residual stream, [..., d_model]."""
        # Qwen4's last step takes all of its streams, so each is given the mean that a tap reads.
        copies = getattr(self.card.config, "hc_count", 1)
        return self._through([self.anatomy.norm], resid.tile(copies))

    def _through(self, modules: list[Any], x: Tensor) -> Tensor:
        y = x.to(self.device, self.network.dtype).reshape(1, -1, x.shape[-1])
        for module in modules:
            with self._lock, self._evaluating(module):
                weight = getattr(module, "weight", None)  # some are kept in float32
                y = module(y.float() if getattr(weight, "dtype", None) == torch.float32 else y)
        return y.to(self.device).reshape(*x.shape[:-1], y.shape[-1])

    def read(self, tokens: Tensor, sites: Collection[Site], visit: Visit) -> None:
        """Run tokens, [row, pos], as far as the last of `sites`. Rows may be padded at the end."""
        with contextlib.suppress(_AllVisited), self._hooks(tokens, sites, visit, stop_early=True):
            self.network(input_ids=tokens, use_cache=False)

    def extend(
        self, tokens: Tensor, mask: Tensor, cache: Any, sites: Collection[Site], visit: Visit
    ) -> Any:
        """Run tokens, [row, pos], after those in `cache` (None at first), and return the new cache.

        `mask` covers the earlier tokens too, and is 0 where a row is padded at its start.
        """
        inputs: dict[Any, Any] = {"input_ids": tokens, "use_cache": True, self._cache_name: cache}
        # A model that is only recurrent applies its mask to the new tokens alone.
        whole = self._cache_name == "past_key_values"
        inputs["attention_mask"] = mask if whole else mask[:, -tokens.shape[1] :]
        if "position_ids" in self._accepts:
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)[:, -tokens.shape[1] :]
        with self._hooks(tokens, sites, visit, stop_early=False):
            return self.network(**inputs)[self._cache_name]

    @contextlib.contextmanager
    def _hooks(
        self, tokens: Tensor, sites: Collection[Site], visit: Visit, stop_early: bool
    ) -> Iterator[None]:
        parts, unvisited, thread = self.anatomy, set(sites), threading.get_ident()
        layer = 0  # of the block that is running; some models use one module in several places

        def at(site: Site, x: Tensor) -> Tensor:
            if site not in unvisited:
                return x
            unvisited.remove(site)
            x = self._show(site, x, tokens.numel(), visit)
            if stop_early and not unvisited:
                raise _AllVisited
            return x

        def before_projection(args: tuple[Any, ...]) -> Any:
            return (at(("z", layer), args[0]), *args[1:])

        def after_block(args: Any, output: Any) -> Any:
            nonlocal layer
            alone = isinstance(output, Tensor)
            x = at(("resid", layer), output if alone else output[0])
            layer += 1
            if isinstance(parts.norm, torch.nn.Identity):
                x = after_norm(args, x)
            return x if alone else (x, *output[1:])

        def after_norm(args: Any, output: Tensor) -> Tensor:
            return at(FINAL, output) if layer == len(parts.blocks) else output

        def skip_logits(args: tuple[Any, ...]) -> Any:
            return (args[0][:, :0], *args[1:])  # the sampler computes the few that are needed

        def ours(hook: Callable[..., Any]) -> Callable[..., Any]:
            """Another thread may be running the same model for its own ends."""
            return lambda _, *given: hook(*given) if threading.get_ident() == thread else None

        projections = {parts.attention_outputs[n] for kind, n in sites if kind == "z"}
        with self._lock, self._evaluating(self.network), contextlib.ExitStack() as hooks:
            for module in projections:
                hooks.enter_context(module.register_forward_pre_hook(ours(before_projection)))
            for module in set(parts.blocks):
                hooks.enter_context(module.register_forward_hook(ours(after_block)))
            hooks.enter_context(parts.norm.register_forward_hook(ours(after_norm)))
            hooks.enter_context(parts.unembedding.register_forward_pre_hook(ours(skip_logits)))
            yield
        if unvisited:
            raise UserError(f"{self.card.name} never computes the site {min(unvisited)}.")

    def _show(self, site: Site, x: Tensor, n_tokens: int, visit: Visit) -> Tensor:
        """Visit x in the layout of `Visit`, and return the result in the model's own."""
        streams_first = x.ndim == 4 and hasattr(self.card.config, "altup_num_inputs")  # Gemma-3n
        laid = x.movedim(0, 2) if streams_first else x
        shape = (1, -1) if site[0] == "z" else (-1, self.card.d_model)
        shown = laid.reshape(n_tokens, *shape).to(self.device)
        if (changed := visit(site, shown)) is shown:
            return x
        changed = changed.to(x.device).reshape(laid.shape)
        return changed.movedim(2, 0) if streams_first else changed
