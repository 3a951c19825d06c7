"""The reference for the engine: transformers' own forward pass and `generate`, with plain hooks."""

import contextlib

import torch


@contextlib.contextmanager
def hooked(network, row):
    """Apply a row's residual edits, keeping count of positions across cached calls."""
    handles = []
    for edit in sorted(row.edits, key=lambda edit: edit.op != "ablate"):
        seen = [-len(row.prompt)]

        def hook(module, args, x, edit=edit, seen=seen):
            position = seen[0] + torch.arange(x.shape[1], device=x.device)
            seen[0] += x.shape[1]
            on = position >= edit.at.start
            if edit.at.stop is not None:
                on &= position < edit.at.stop
            value = edit.value.to(x)
            if edit.op == "ablate":
                value = -(x @ value)[..., None] * value / value.dot(value)
            return x + on[:, None] * value

        handles.append(network.model.layers[edit.site[1]].register_forward_hook(hook))
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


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
def forward(network, row, layer=0):
    """Logits and one layer's output, at every position of the prompt and reply."""
    ids, kept = torch.tensor([[*row.prompt, *row.reply]], device=network.device), []
    with hooked(network, row):
        handle = network.model.layers[layer].register_forward_hook(lambda *a: kept.append(a[2]))
        logits = network(ids).logits
        handle.remove()
    return logits[0].float().cpu(), kept[0][0].float().cpu()


def assert_same_tokens(ours, theirs, logits):
    """Equal up to a step whose top two scores lie within 1e-3."""
    for step, pair in enumerate(zip([*ours, None], [*theirs, None], strict=False)):
        if pair[0] != pair[1]:
            best, second = logits[step].topk(2).values
            assert best - second < 1e-3, f"step {step}: {ours} != {theirs}"
            return
