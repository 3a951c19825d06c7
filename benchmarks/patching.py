"""A full head-patching grid: the engine beside TransformerLens, in one run.

    python benchmarks/patching.py MODEL [--random-weights] [--layer 13] [--peer-batches 1 16]

Ours is the median over new items, after one warm-up item; then the mean with two items under way
at once, as a study runs them. TransformerLens patches one item, a head a pass as its own routines
do, and again with several heads in a batch.
"""

import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from harness import arguments, load, release, report, timed

from reasonscope.backend.analysis.patching import Cell, patch
from reasonscope.backend.analysis.reference import Reference
from reasonscope.backend.engine import Engine
from reasonscope.backend.rows import Row
from reasonscope.backend.steering import steering_edits
from reasonscope.precompute import check
from reasonscope.precompute.inside import heads


def main():
    parser = arguments(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-batches", type=int, nargs="*", default=[1, 16])
    args = parser.parse_args()
    card, network = load(args)
    engine, rng = Engine(card, network, max_rows=128), np.random.default_rng(0)

    def tokens(count):
        return rng.integers(card.config.vocab_size, size=count).tolist()

    vector = check.random_direction(engine, tokens(64), args.layer, "generated")
    edits, metric = steering_edits(vector, 0.5), heads.option_leads(engine, [10, 11, 12])
    rows = [
        Row(tokens(args.prompt_tokens), tokens(args.new_tokens), edits=edits)
        for _ in range(1 + 3 * args.repeats)
    ]
    alone, paired, row = rows[: 1 + args.repeats], rows[1 + args.repeats :], rows[args.repeats]
    runs = [timed(heads.patch_heads, engine, each, metric) for each in alone]
    with ThreadPoolExecutor(2) as pool:
        _, total = timed(
            lambda: [*pool.map(lambda x: heads.patch_heads(engine, x, metric), paired)]
        )
    found, ours = runs[-1][0], statistics.median(seconds for _, seconds in runs[1:])
    grid = np.array(list(found.heads.values()))

    reference, grids = Reference(network), {"engine": grid}
    cells = [[], *([Cell(("z", layer), head)] for layer, head in found.heads)]
    pair, others = (row, replace(row, edits=())), {}
    for batch in args.peer_batches:
        reference.patch(*pair, cells[:batch], metric, batch=batch)
        theirs, seconds = timed(reference.patch, *pair, cells, metric, batch=batch)
        grids["TransformerLens"] = theirs[1:].numpy()
        others[f"TransformerLens, {batch} a pass"] = seconds
    note = f"{total / len(paired):.3g} s each with two items at once"
    report(f"Patching {len(grid)} heads of one item", ours, others, note=note)

    # One head of a random model does about as much as bf16's rounding, so parity needs float32.
    del engine, reference
    release()
    engine, some = Engine(card, network.float(), max_rows=32), slice(None, None, 18)
    cells = [[], *cells[1:][some]]
    exact = Reference(network).patch(*pair, cells, metric)[1:].numpy()
    apart = abs(patch(engine, *pair, cells, metric)[1:].numpy() - exact).max()
    print(f"float32, {len(exact)} heads: effects to {abs(exact).max():.3g}, apart by {apart:.3g}")
    for name, rounded in grids.items():
        print(
            f"{name} as timed: standard deviation from float32 {(rounded[some] - exact).std():.3g}"
        )


if __name__ == "__main__":
    main()
