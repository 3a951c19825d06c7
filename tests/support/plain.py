"""The reference for the engine: transformers' own forward pass and `generate`, with plain hooks."""

import contextlib
import re

import torch
from torch import nn


def blocks(network):
    """The first list of modules whose class is named as a block or a layer of text."""
    lists = (each for each in network.modules() if isinstance(each, nn.ModuleList))
    named = (each for each in lists if re.search("Block|Layer", type(each[0]).__name__))
    return next(each for each in named if not re.search("Vision|Siglip", type(each[0]).__name__))


def output_projection(block):
    """The one whose input is the heads' outputs."""
    name = r"(attn|attention|mixer|temporal_block)\.(o_proj|out_proj|c_proj|dense|Wo)$"
    return next(module for path, module in block.named_modules() if re.search(name, path))


def _hook(network, site, change):
    """`change` takes and returns [1, pos, ..., width]. Returns the hook's handle."""
    kind, layer = site
    if kind == "z":
        projection = output_projection(blocks(network)[layer])
        return projection.register_forward_pre_hook(lambda _, args: change(args[0]))
    if kind == "final":
        return network.get_output_embeddings().register_forward_pre_hook(
            lambda _, args: change(args[0])
        )

    def after(module, args, out):
        x = out if torch.is_tensor(out) else out[0]
        if hasattr(network.config, "altup_num_inputs"):  # its residual streams come first
            x = change(x.movedim(0, 2)).movedim(2, 0)
        elif hasattr(network.config, "hc_count"):  # they lie end to end
            x = change(x.unflatten(2, (network.config.hc_count, -1))).flatten(2)
        else:
            x = change(x)
        return x if torch.is_tensor(out) else (x, *out[1:])

    return blocks(network)[layer].register_forward_hook(after)


@contextlib.contextmanager
def hooked(network, row):
    """Apply a row's edits, keeping count of positions across cached calls."""
    with contextlib.ExitStack() as handles:
        for edit in sorted(row.edits, key=lambda edit: ["ablate", "add", "set"].index(edit.op)):
            seen = [-len(row.prompt)]

            def change(x, edit=edit, seen=seen):
                position = seen[0] + torch.arange(x.shape[1], device=x.device)
                seen[0] += x.shape[1]
                on = position >= edit.at.start
                if edit.at.stop is not None:
                    on &= position < edit.at.stop
                x, value = x.clone(), edit.value.to(x)
                start = (edit.head or 0) * value.shape[-1]
                part = x[..., start : start + value.shape[-1]]
                if edit.op == "ablate":
                    value = -(part[:, on] @ value)[..., None] * value / value.dot(value)
                part[:, on] = value if edit.op == "set" else part[:, on] + value
                return x

            handles.enter_context(_hook(network, edit.site, change))
        yield


@torch.no_grad()
def generate(network, row, stop_tokens):
    """Greedy tokens without the stop token, and each step's logits."""
    ids = torch.tensor([[*row.prompt, *row.reply]], device=network.device)
    with hooked(network, row):
        out = network.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=row.sampling.max_tokens,
            do_sample=False,
            eos_token_id=sorted(stop_tokens),
            output_logits=True,
            return_dict_in_generate=True,
        )
    tokens = out.sequences[0, ids.shape[1] :].tolist()
    return [t for t in tokens if t not in stop_tokens], torch.cat(out.logits).float().cpu()


@torch.no_grad()
def forward(network, row, layer=0, kind="resid"):
    """Logits and the activations at one site, at every position of the prompt and reply."""
    ids, kept = torch.tensor([[*row.prompt, *row.reply]], device=network.device), []
    with hooked(network, row), _hook(network, (kind, layer), lambda x: kept.append(x.clone()) or x):
        logits = network(ids, use_cache=False).logits
    return logits[0].float().cpu(), kept[0][0].float().cpu()


def assert_same_tokens(ours, theirs, logits):
    """Equal up to a step whose top two scores lie within 1e-3."""
    for step, pair in enumerate(zip([*ours, None], [*theirs, None], strict=False)):
        if pair[0] != pair[1]:
            best, second = logits[step].topk(2).values
            assert best - second < 1e-3, f"step {step}: {ours} != {theirs}"
            return
