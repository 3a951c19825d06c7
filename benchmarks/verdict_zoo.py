"""Verdicts of vectors whose truth is known, on every layout, through the whole pipeline.

    python benchmarks/verdict_zoo.py [--seeds 0 20] [--only PATTERN] [--plain] [--out FILE]

tests/support/zoo holds the hand-built model, the tables and the vectors. Each verdict is a line of
the output file. Studies that are already there are not run again, so processes can share seeds.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

import pandas as pd
from plain_zoo import judge_study

from reasonscope.evidence import verdict
from reasonscope.precompute.pipeline import run_study
from reasonscope.store import Results
from reasonscope.study import Study
from reasonscope.study.files import load_study

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
import zoo

_VERDICTS = """
SELECT arm AS truth, verdict, doubt, measure, option, strength,
    (SELECT count(*) FROM replies r WHERE r.arm IN (v.arm, 'unsteered')
        OR starts_with(r.arm, v.arm || '/')) AS replies,
    (SELECT bool_or(found) FROM side_effects s WHERE s.arm = v.arm AND aspect = 'bias') AS bias
FROM verdicts v
"""


def run_pipeline(study: Study) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        run_study(study, Path(folder), only="verdicts")
        with Results(folder) as results:
            return results.rows(_VERDICTS)


def judge(model: Path, layout: str, seed: int, args: argparse.Namespace) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        study, right = zoo.write_study(folder, model, layout, seed, args.truths)
        rows = (judge_study if args.plain else run_pipeline)(load_study(study)) if right else []
    about = {"layout": layout, "seed": seed}
    return [about | row | {"right": row["verdict"] in right[row["truth"]]} for row in rows]


def summarise(lines: pd.DataFrame) -> str:
    lines["false"] = lines["verdict"].isin(verdict.CLAIMS) & ~lines["right"]
    cells = lines.groupby(["layout", "truth"], sort=False)["right"]
    table = (cells.sum().astype(str) + "/" + cells.size().astype(str)).unstack(fill_value="")
    by_truth = lines.groupby("truth", sort=False).agg(
        studies=("right", "size"),
        right=("right", "mean"),
        false_claims=("false", "sum"),
        bias_named=("bias", lambda named: named.eq(True).mean()),
        replies=("replies", "median"),
    )
    return f"Right verdicts:\n{table.to_string()}\n\n{by_truth.round(3).to_string()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 20), help="from and up to")
    parser.add_argument("--only", default="", help="run the layouts whose names match this")
    parser.add_argument("--truths", nargs="+", choices=zoo.TRUTHS)
    parser.add_argument("--plain", action="store_true", help="use plain_zoo.py, which is quicker")
    parser.add_argument("--out", type=Path, default=Path("runs/zoo.jsonl"))
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.touch()
    done = {(row["layout"], row["seed"]) for row in map(json.loads, args.out.open())}
    with tempfile.TemporaryDirectory() as model:
        zoo.save_model(Path(model))
        for seed in range(*args.seeds):
            for layout in zoo.LAYOUTS:
                if re.search(args.only, layout) and (layout, seed) not in done:
                    rows = judge(Path(model), layout, seed, args)
                    with args.out.open("a") as file:
                        file.writelines(json.dumps(row) + "\n" for row in rows)
    print(summarise(pd.read_json(args.out, lines=True)))


if __name__ == "__main__":
    main()
