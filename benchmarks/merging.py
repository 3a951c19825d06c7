"""Why the paper's weights merge the refined vectors: change one thing at a time.

    python benchmarks/merging.py runs/quick   # a run's own pairs and subspaces
    python benchmarks/merging.py              # synthetic ones, up to the paper's size

Each line gives the mean cosine between the tasks' vectors before and after refinement, and the
mean length of the refined ones. No model is loaded. The run must have trained its own SAE.
"""

import argparse
from itertools import product
from pathlib import Path

import duckdb
import torch
from safetensors.torch import load_file
from torch.nn.functional import normalize

from reasonscope.precompute.methods import refinement
from reasonscope.precompute.methods.probe import fit_probes
from reasonscope.precompute.methods.refinement import PAPER, Weights
from reasonscope.precompute.sweep.pairs import training_pairs
from reasonscope.store import FILE, FILES, Tables, quote

TASKS, STEPS, LR = 3, 300, 1e-3
SPREAD = 0.3  # the length of a synthetic activation's noise, as a share of its norm


def of_run(folder):
    """Each task's activations, labels and subspace. Only a run's parts hold activations."""
    con = duckdb.connect()
    con.execute(f"ATTACH {quote(folder / FILE)} AS run (READ_ONLY)")
    parts = quote(folder / "parts/generate/*/_activations.parquet")
    con.execute(f"CREATE VIEW _activations AS FROM read_parquet({parts})")
    for table in ("pairs", "items", "replies", "saes", "subspaces"):
        con.execute(f"CREATE VIEW {table} AS FROM run.{table}")
    run = Tables(con)
    [sae] = run.rows("FROM saes WHERE role = 'subspace'")
    decoder = normalize(load_file(folder / FILES / f"{sae['name']}.safetensors")["W_dec"])
    rows = run.rows("FROM subspaces ORDER BY task")
    pairs = [training_pairs(run, row["task"], sae["layer"]) for row in rows]
    xs, ys = [torch.from_numpy(p.x) for p in pairs], [torch.from_numpy(p.y) for p in pairs]
    return xs, ys, [refinement.span(decoder[row["features"]]) for row in rows]


def synthetic(width=576, pairs=25, norm=100, gap=10, share=0.125):
    """Each task's sides lie `gap` standard deviations apart, along a direction of its own.

    A subspace has this `share` of the dimensions, and holds over half of that direction.
    """
    torch.manual_seed(0)
    centre, y = normalize(torch.randn(width), dim=0), (torch.arange(2 * pairs) % 2).float()
    bases = [
        refinement.random_span(torch.empty(int(share * width), width), n) for n in range(TASKS)
    ]
    xs = []
    for basis in bases:
        direction = normalize(basis[0] + normalize(torch.randn(width), dim=0), dim=0)
        noise = torch.randn(len(y), width) + gap * (y[:, None] - 0.5) * direction
        xs.append(norm * (centre + SPREAD * noise / width**0.5))
    return xs, [y] * TASKS, bases


def show(label, xs, ys, bases, weights=PAPER, steps=STEPS, norm=None):
    if norm:
        xs = [x * norm / x.norm(dim=-1).median() for x in xs]
    probes = fit_probes(xs, ys, STEPS, LR)
    [refined] = refinement.refine(xs, ys, probes, bases, [weights], steps, LR)
    before, after = (
        refinement.other_cosines(each).mean() / (len(xs) - 1) for each in (probes[0], refined)
    )
    length = refined.norm(dim=-1).mean()
    print(f"{label:<52} {before:5.2f} -> {after:5.3f}   length {length:5.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", type=Path, help="a run's folder, with its parts")
    if folder := parser.parse_args().run:
        real = of_run(folder)
        print(f"Activations have a norm of {torch.cat(real[0]).norm(dim=-1).median():.0f}")
        show("As in the study", *real)
        show("Each pair of tasks counted once", *real, Weights(0.05, 0.01))
        for steps in (10, 30, 3000):
            show(f"{steps} steps", *real, steps=steps)
        for norm in (30, 3):
            show(f"Scaled to a norm of {norm}", *real, norm=norm)
        for steps, weights in product((STEPS, 3000), (PAPER, Weights(0.1, 0))):
            label = f"Norm 10, {steps} steps, subspace weight {weights.subspace}"
            show(label, *real, weights, steps, norm=10)
        show("No subspace loss", *real, Weights(0.1, 0))
        for weight in (0.01, 0.003, 0.001):
            show(f"Complementary weight {weight}", *real, Weights(weight, 0.01))
        return
    large = {"width": 4096, "pairs": 1000}
    for change in (
        *({}, {"pairs": 2000}, {"width": 4096}, {"norm": 10}),
        *({"pairs": 2000, "gap": 2}, large, large | {"norm": 10}),
        large | {"norm": 10, "share": 3000 / 4096},
    ):
        label = ", ".join(f"{key} {value:.4g}" for key, value in change.items())
        show(label or "Toy size", *synthetic(**change))


if __name__ == "__main__":
    main()
