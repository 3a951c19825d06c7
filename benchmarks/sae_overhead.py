"""What SAE statistics add to generation, in time and memory. The SAE is random.

    python benchmarks/sae_overhead.py MODEL [--random-weights] [--features 32768]

Times each workload plainly and with the statistics pooled as it runs, turn about, and keeps the
best of each. Also times the forced replay by which a study reads replies that it already has.
"""

import time
from dataclasses import replace

import numpy as np
import torch
from harness import arguments, load, report
from sae_lens import JumpReLUSAE, JumpReLUSAEConfig

from reasonscope.backend.engine import Engine
from reasonscope.backend.rows import Edit, Row, Sampling
from reasonscope.backend.sae import Sae, SaeInfo
from reasonscope.backend.sae.tap import FeatureTap

ARMS = {"extract": 1, "three-settings": 3, "sweep": 16}


def random_sae(engine, layer, width):
    """JumpReLU, like Llama Scope and Gemma Scope. Its cost does not depend on what fires."""
    config = JumpReLUSAEConfig(d_in=engine.card.d_model, d_sae=width, device=str(engine.device))
    module = JumpReLUSAE(config).to(engine.network.dtype)
    return Sae(SaeInfo("random", layer, width, "trained", None, None, "{}"), module)


def make_rows(args, card, count, n_arms):
    rng = np.random.default_rng(0)
    prompts = rng.integers(
        10, card.config.vocab_size, (max(1, count // n_arms), args.prompt_tokens)
    )
    vectors = torch.from_numpy(rng.normal(size=(n_arms - 1, card.d_model))).float()
    arms = [(), *((Edit(("resid", args.layer), vector),) for vector in vectors)]
    sampling = Sampling(args.new_tokens, stop=frozenset())
    return [Row(prompt, (), sampling, edits) for prompt in prompts.tolist() for edits in arms]


def measure(engine, rows, sae=None):
    """Seconds, peak megabytes above what was held before (CUDA only), and the rows' ends."""
    cuda = engine.device.type == "cuda"
    engine.forget()
    if cuda:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    held, start = torch.cuda.memory_allocated() if cuda else 0, time.perf_counter()
    taps = [FeatureTap(sae, [n % 3 for n in range(len(rows))], 3)] if sae else []
    ends = engine.run(rows, taps)
    for tap in taps:
        assert tap.totals().tokens.sum() >= len(rows) and tap.peaks()[0].any()
    if cuda:
        torch.cuda.synchronize()
    megabytes = round((torch.cuda.max_memory_allocated() - held) / 1e6) if cuda else None
    return time.perf_counter() - start, megabytes, ends


def main():
    parser = arguments(__doc__)
    parser.add_argument("work", nargs="*", default=list(ARMS), help=" ".join(ARMS))
    parser.add_argument("--features", type=int, default=32768)
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()

    card, network = load(args)
    engine = Engine(card, network)
    sae = random_sae(engine, args.layer + 1, args.features)
    for work in args.work:
        rows = make_rows(args, card, args.rows, ARMS[work])
        plain, pooled = [], []
        for _ in range(args.repeats):  # the first round also captures graphs
            plain.append(measure(engine, rows)[0])
            seconds, megabytes, ends = measure(engine, rows, sae)
            pooled.append(seconds)
        forced = [
            replace(r, reply=e.tokens, sampling=None) for r, e in zip(rows, ends, strict=True)
        ]
        replay = min(measure(engine, forced, sae)[0] for _ in range(args.repeats))
        note = f"they add {min(pooled) / min(plain) - 1:.1%}; a replay takes {replay:.3g} s"
        note += f"; {megabytes:,} MB" if megabytes else ""
        report(f"{work}: {len(rows)} rows with SAE statistics", min(pooled), note=note)


if __name__ == "__main__":
    main()
