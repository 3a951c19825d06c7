"""Steered generation: the engine beside transformers' `generate` with a hook, in one run.

    python benchmarks/generation.py MODEL [--random-weights] [--data FOLDER] [WORK ...]

Rates count new tokens and include the prompts' time. The engine starts with an empty cache, after
compiling and capturing. Each of the peer's batch sizes is timed on one full batch, after a warm-up.
The peer gains nothing from arms that share a prompt, so it is timed once for each kind of prompt.
"""

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import arguments, load, release, timed

from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.taps import Mean
from reasonscope.backend.model import sharing_weights
from reasonscope.backend.rows import Edit, Row, Sampling
from reasonscope.precompute.tasks.load import load_task
from reasonscope.study.tasks import TaskSpec

# name: (prompts as a multiple of --prompts, steered arms or 0 for pooling, real prompts and ragged)
WORK = {
    "sweep": (1, 16, False),
    "sweep-ragged": (2, 16, True),
    "extract": (8, 0, False),
    "extract-ragged": (16, 0, True),
}


def real_prompts(card, folder):
    """The three benchmarks' weak prompts, shuffled together."""
    prompts = []
    for name in ("justlogic", "deer", "art"):
        spec = TaskSpec(benchmark=name, folder=folder and folder / name)
        task = load_task(name, spec, seed=0, limit=None)
        prompts += [card.prompt(item.weak) for item in task.items]
    return [prompts[n] for n in np.random.default_rng(0).permutation(len(prompts))]


def make_rows(args, card, work, rng, real):
    multiple, n_arms, ragged = WORK[work]
    n_prompts = multiple * args.prompts
    if ragged:
        prompts = [real[n] for n in rng.choice(len(real), n_prompts, replace=False)]
    else:
        prompts = rng.integers(10, 40000, (n_prompts, args.prompt_tokens)).tolist()
    vectors = torch.from_numpy(rng.normal(size=(n_arms, card.d_model))).float()
    arms = [(Edit(("resid", args.layer), vector),) for vector in vectors] or [()]
    lengths = (20, 4 * args.new_tokens + 1) if ragged else (args.new_tokens, args.new_tokens + 1)
    return [
        Row(prompt, (), Sampling(int(rng.integers(*lengths)), stop=frozenset()), edits)
        for prompt in prompts
        for edits in arms
    ]


def rehearsal(rows):
    """Short rows that end a few at a time, so that every batch size has its graph."""
    ends = [Sampling(2 + n * 48 // len(rows), stop=frozenset()) for n in range(len(rows))]
    return [
        replace(r, prompt=r.prompt[-8:], sampling=end) for r, end in zip(rows, ends, strict=True)
    ]


def run_engine(engine, rows, layer):
    taps = [] if rows[0].edits else [Mean(("resid", layer))]
    results = engine.run(rows, taps)
    for tap in taps:
        [tap.take(n) for n in range(len(rows))]
    return results


@torch.no_grad()
def run_peer(network, rows, layer, chunk):
    """One left-padded batch. `generate` keeps a finished row until the longest ends."""
    width, device = max(len(row.prompt) for row in rows), network.device
    ids = torch.tensor([[0] * (width - len(r.prompt)) + r.prompt for r in rows], device=device)
    lengths = torch.tensor([len(row.prompt) for row in rows], device=device)
    steers = bool(rows[0].edits)
    values = torch.zeros(len(rows), network.config.hidden_size, device=device)
    if steers:
        values = torch.stack([row.edits[0].value for row in rows]).to(device, network.dtype)

    def hook(module, inputs, x):
        if x.shape[1] == 1 and steers:
            return x + values[:, None]
        if x.shape[1] == 1:
            values.add_(x[:, 0])

    layers = network.model.layers  # the warm-up has few
    handle = layers[min(layer, len(layers) - 1)].register_forward_hook(hook)
    try:
        network.generate(
            ids,
            attention_mask=(torch.arange(width, device=device) >= width - lengths[:, None]).long(),
            max_new_tokens=max(row.sampling.max_tokens for row in rows),
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
            prefill_chunk_size=chunk,
        )
    finally:
        handle.remove()


@torch.no_grad()
def parity(network, row, result, layer):
    """The mean distance of our log-probabilities from a plain hooked pass over the same tokens."""

    def hook(module, inputs, x):
        for edit in row.edits:
            x[:, len(row.prompt) :] += edit.value.to(x)

    handle = network.model.layers[layer].register_forward_hook(hook)
    ids = torch.tensor([row.prompt + result.tokens], device=network.device)
    logits = network(ids).logits[0, len(row.prompt) - 1 : -1].float()
    handle.remove()
    theirs = logits.log_softmax(-1)[range(len(logits)), result.tokens].cpu()
    return float((theirs - torch.tensor(result.logprobs)).abs().mean())


def new_tokens(rows):
    return sum(row.sampling.max_tokens for row in rows)


def time_peer(network, rows, size, *settings):
    """Tokens a second at one batch size. It gets the rows of middling length, so little padding."""
    by_length = sorted(rows, key=lambda row: len(row.prompt))
    batch = by_length[(len(rows) - size) // 2 :][:size]
    shallow = sharing_weights(network)
    del shallow.model.layers[2:]  # enough for attention libraries to plan for every length
    try:
        run_peer(shallow, batch, *settings)
        return new_tokens(batch) / timed(run_peer, network, batch, *settings)[1]
    except torch.OutOfMemoryError:
        return 0.0


def main():
    parser = arguments(__doc__)
    parser.add_argument("work", nargs="*", default=["sweep"], help=" ".join(WORK))
    parser.add_argument("--data", type=Path, help="holds justlogic/, deer/ and art/")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--batches", type=int, nargs="*", default=[16, 256, 384, 512])
    parser.add_argument("--ragged-batches", type=int, nargs="*", default=[128, 256, 512])
    parser.add_argument("--peer-chunk", type=int, help="prompt tokens a pass, to fit more rows")
    args = parser.parse_args()

    (card, network), rng = load(args), np.random.default_rng(0)
    real = real_prompts(card, args.data) if any(WORK[work][2] for work in args.work) else []
    engine, start_up = timed(Engine, card, network)
    path = f"plain hooks, as {engine.plain_reason}" if engine.plain_reason else "the fast engine"
    print(f"engine ready in {start_up:.1f} s, on {path}")
    figures, last_rows = {}, {}
    for work in args.work:
        rows = last_rows[work] = make_rows(args, card, work, rng, real)
        if network.device.type == "cuda":
            run_engine(engine, rehearsal(rows), args.layer)
            run_engine(
                engine, [replace(row, sampling=Sampling(2)) for row in rows[:1024]], args.layer
            )
        engine.forget()
        results, seconds = timed(run_engine, engine, rows, args.layer)
        gap = round(parity(network, rows[-1], results[-1], args.layer), 5)
        rate = round(new_tokens(rows) / seconds)
        figures[work] = {
            "rows": len(rows),
            "seconds": round(seconds, 2),
            "engine": rate,
            "parity": gap,
        }
        print(work, figures[work], flush=True)

    engine = results = None  # the peer gets all the memory
    if network.device.type == "cuda":  # or its growing cache would fragment that memory
        release()
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    # For experts, `generate` would copy their weights for each token, which no large batch fits.
    network._optimize_model_for_decode = contextlib.nullcontext
    peers = {False: dict.fromkeys(args.batches), True: dict.fromkeys(args.ragged_batches)}
    for work, rows in last_rows.items():
        peer = peers[WORK[work][2]]
        for size in (size for size, rate in peer.items() if rate is None and size <= len(rows)):
            release()
            peer[size] = round(time_peer(network, rows, size, args.layer, args.peer_chunk))
            print(f"{work}: generate at batch {size}: {peer[size]}", flush=True)
        if best := max(filter(None, peer.values()), default=0):
            print(f"{work}: {figures[work]['engine'] / best:.2f} times generate's best")


if __name__ == "__main__":
    main()
