"""Steered generation: the engine beside its peers and the hardware's limit, in one run.

    python benchmarks/generation.py MODEL [WORK ...] [--random-weights] [--llama-cpp FOLDER]

Rates count new tokens and include the prompts' time. The engine starts with an empty cache, after
compiling and capturing. The limit is the products (or reading the weights, if that takes longer)
plus reading keys and values, with a prompt and the layers under an edit shared between arms.
"""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import peers
import torch
from harness import arguments, load, measure_hardware, release, report, timed

from reasonscope.backend.engine import Engine
from reasonscope.backend.engine.taps import Mean
from reasonscope.backend.model.anatomy import anatomy_of
from reasonscope.backend.rows import STEER_FROM, Edit, Row, Sampling
from reasonscope.precompute.tasks.load import load_task
from reasonscope.study.tasks import TaskSpec


@dataclass(frozen=True)
class Work:
    """Some prompts under some arms. With no arm, each reply's activations are pooled instead."""

    prompts: int = 64
    arms: int = 16
    prompt_tokens: int | None = None  # by default, the command line's
    new_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_logprobs: int = 0
    steer_from: str = "generated"
    every_layer: bool = False
    ragged: bool = False  # real prompts, and replies of 20 tokens to four times the usual length


WORK = {
    "sweep": Work(),
    "top-p": Work(temperature=0.7, top_p=0.95),
    "logprobs": Work(top_logprobs=20),
    "prompt-steered": Work(steer_from="prompt"),
    "every-layer": Work(every_layer=True),
    "thinking": Work(16, 16, 150, 2048, temperature=0.7, top_p=0.95),
    "one-token": Work(512, 32, 150, 1, steer_from="last_prompt_token"),
    "sweep-ragged": Work(128, ragged=True),
    "extract": Work(512, 0),
    "extract-ragged": Work(1024, 0, ragged=True),
    "one-reply": Work(1, 1, 40, 32),
    "five-arms": Work(1, 5, 40, 32),
    "small-sweep": Work(8, 16, 200, 32),
}


def real_prompts(card, folder):
    """The weak prompts of the three benchmarks."""
    names = "justlogic", "deer", "art"
    specs = {name: TaskSpec(benchmark=name, folder=folder and folder / name) for name in names}
    tasks = [load_task(name, spec, seed=0, limit=None) for name, spec in specs.items()]
    return [card.prompt(item.weak) for task in tasks for item in task.items]


def make_rows(args, card, work):
    rng = np.random.default_rng(args.seed)
    if work.ragged:
        real = real_prompts(card, args.data)
        prompts = [real[n] for n in rng.choice(len(real), work.prompts, replace=False)]
    else:
        most = min(40000, card.config.vocab_size)
        prompts = rng.integers(10, most, (work.prompts, work.prompt_tokens)).tolist()
    layers, at = range(card.n_layers) if work.every_layer else [args.layer], work.steer_from
    vectors = torch.from_numpy(rng.normal(size=(work.arms, len(layers), card.d_model))).float()
    arms = [
        tuple(Edit(("resid", n), x, at=STEER_FROM[at]) for n, x in zip(layers, own, strict=True))
        for own in vectors
    ]
    lengths = (20, 4 * work.new_tokens) if work.ragged else (work.new_tokens,) * 2

    def sampling(key):
        length = int(rng.integers(*lengths, endpoint=True))
        return Sampling(length, work.temperature, key, work.top_p, frozenset(), work.top_logprobs)

    return [Row(p, (), sampling(n), edits) for n, p in enumerate(prompts) for edits in arms or [()]]


def rehearse(engine, rows, layer):
    """Short rows that end a few at a time, so that every batch size has its graph."""

    def cut(row, length):
        shorter = replace(row.sampling, max_tokens=min(length, row.sampling.max_tokens))
        return replace(row, sampling=shorter)

    if engine.device.type != "cuda":  # a CPU only has to bring the weights into memory
        return run_engine(engine, [cut(rows[0], 2)], layer)
    ragged = [cut(row, 2 + n * 48 // len(rows)) for n, row in enumerate(rows)]
    run_engine(engine, [replace(row, prompt=row.prompt[-8:]) for row in ragged], layer)
    run_engine(engine, [cut(row, 2) for row in rows[:1024]], layer)


def run_engine(engine, rows, layer):
    taps = [] if rows[0].edits else [Mean(("resid", layer))]
    results = engine.run(rows, taps)
    for tap in taps:
        [tap.take(n) for n in range(len(rows))]
    return results


def least_seconds(card, network, rows, hardware):
    """The least time in which the hardware could run these rows of a dense model."""
    anatomy, size = anatomy_of(network), network.dtype.itemsize
    blocks = sum(weight.numel() for weight in anatomy.blocks.parameters())
    unembedding = anatomy.unembedding.weight.numel()

    def products(n_tokens, n_drawn):
        flops = 2 * (blocks * n_tokens + unembedding * n_drawn)
        return max(flops / hardware.flops, (blocks + unembedding) * size / hardware.bandwidth)

    def own(row):
        """How much of the prompt an arm computes for itself, in tokens through every layer."""
        return max(
            (
                min(len(row.prompt), -edit.at.start) * (1 - (edit.site[1] + 1) / card.n_layers)
                for edit in row.edits
            ),
            default=0,
        )

    shared, longest = {}, Counter()
    for row in rows:
        shared[id(row.prompt)] = len(row.prompt) - own(row)
        longest[id(row.prompt)] = max(longest[id(row.prompt)], row.sampling.max_tokens)
    owned = np.array([own(row) for row in rows])
    steps = np.array([row.sampling.max_tokens - 1 for row in rows])
    seconds = products(
        sum(shared.values()) + owned.sum(), len(rows) if owned.any() else len(shared)
    )
    seconds += sum(products(*[(steps > step).sum()] * 2) for step in range(steps.max()))
    cells = sum(n * (longest[key] - 1) for key, n in shared.items())
    cells += (steps * (owned + (steps + 1) / 2)).sum()
    return seconds + cells * card.cache_width * size / hardware.bandwidth


def main():
    parser = arguments(__doc__)
    parser.add_argument("work", nargs="*", default=["sweep"], help=" ".join(WORK))
    parser.add_argument("--data", type=Path, help="holds justlogic/, deer/ and art/")
    parser.add_argument("--prompts", type=int, help="in place of each work's own number")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=1, help="the median is reported")
    parser.add_argument("--plain", action="store_true", help="use plain hooks, not the fast engine")
    parser.add_argument("--batches", type=int, nargs="*", default=[256, 512], help="of `generate`")
    parser.add_argument("--peer-chunk", type=int, help="prompt tokens a pass, to fit more rows")
    parser.add_argument("--llama-cpp", type=Path, help="the folder that holds its programs")
    args = parser.parse_args()

    card, network = load(args)
    hardware = measure_hardware(network.device, network.dtype)
    release()
    engine, start_up = timed(Engine, card, network, plain=args.plain)
    path = f"plain hooks, as {engine.plain_reason}" if engine.plain_reason else "the fast engine"
    print(f"Ready in {start_up:.1f} s, on {path}.")
    done = []
    for name in args.work:
        work = replace(
            WORK[name],
            prompts=args.prompts or WORK[name].prompts,
            prompt_tokens=WORK[name].prompt_tokens or args.prompt_tokens,
            new_tokens=WORK[name].new_tokens or args.new_tokens,
        )
        rows, times = make_rows(args, card, work), []
        rehearse(engine, rows, args.layer)
        for _ in range(args.repeats):
            engine.forget()
            results, seconds = timed(run_engine, engine, rows, args.layer)
            times.append(seconds)
        gap = peers.parity(network, rows[-1], results[-1])
        done.append((name, work, rows, np.median(times), gap))
        print(f"{name}: {np.median(times):.2f} s", flush=True)

    engine = results = None  # the peer gets all the memory
    if network.device.type == "cuda":  # or its growing cache would fragment that memory
        release()
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    llama = args.llama_cpp and peers.LlamaCpp(args.llama_cpp, network)
    for name, work, rows, seconds, gap in done:
        sizes = work.prompts, work.arms or 1, work.prompt_tokens, work.new_tokens
        chunk = {"prefill_chunk_size": args.peer_chunk}
        others = peers.generate_seconds(network, rows, args.batches, **chunk)
        note, count = f"log-probabilities within {gap:.1g}", peers.new_tokens(rows)
        if llama:
            times = [llama.seconds(*sizes) for _ in range(args.repeats)]
            others["llama.cpp"], unsteered = np.median(times, axis=0)
            note += f"; llama.cpp without steering, in one batch: {count / unsteered:.3g} tokens/s"
        # The limit counts neither the experts that rest nor the text that real prompts share.
        known = not (work.ragged or any("experts" in key for key in network.state_dict()))
        report(
            "{}: {} × {} arms, {} + {} tokens".format(name, *sizes),
            *(seconds, others, count),
            least=least_seconds(card, network, rows, hardware) if known else None,
            note=note,
        )


if __name__ == "__main__":
    main()
