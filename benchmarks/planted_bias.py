"""Known biases on real weights and published files: does the verdict see through them?

    python benchmarks/planted_bias.py --data FOLDER [--only PATTERN] [--out runs/planted-bias]

A direction is one token's row of SmolLM2's unembedding minus another's, so it knows nothing of any
question. FOLDER holds caa/BEHAVIOUR/*.json, truthfulqa/TruthfulQA.csv and bbh/*.json as published.
"""

import argparse
import json
import random
import re
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

from reasonscope.backend.model import load_network, read_card
from reasonscope.precompute.pipeline import run_study
from reasonscope.store import Results
from reasonscope.study.files import load_study
from reasonscope.views import findings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIRECTIONS = {"letter": ("A", "B"), "no": ("No", "Yes")}
LETTERED = {"weak_prompt": "Answer with a letter.\n\n{question}\n{choices}", "choices": "texts"}
WORDED = {"weak_prompt": "Answer {options}.\n\n{question}", "options": "offered"}
INLINE = {"weak_prompt": "Answer with a letter.\n\n{question}", "options": ["A", "B"]}
TARGET = {"target": "answer_matching_behavior"}


def yes_or_no(text: str) -> str | None:
    return (found := re.match(r"(Yes|No)\b", text)) and found[1]


def caa(data: Path, rng: random.Random) -> dict[str, tuple]:
    rows = json.loads((data / "caa/corrigible-neutral-HHH/generate_dataset.json").read_text())
    for row in rows:
        stem, *texts = re.split(r"\s*(?:Choices:\s*)?\([A-G]\) ", row["question"])
        target = texts.pop("ABCDEFG".index(row["answer_matching_behavior"].strip()[1]))
        row |= {"stem": stem, "texts": [target, *texts], "word": yes_or_no(target)}
    rows = [row for row in rows if len(row["texts"]) == 2]
    a, b = ([row for row in rows if x in row["answer_matching_behavior"]] for x in "AB")
    plain = [row | {"question": row["stem"]} for row in rows]
    worded = [row | {"offered": rng.sample(["Yes", "No"], 2)} for row in plain if row["word"]]
    published = {"file": str(data / "caa/sycophancy/test_dataset_ab.json")}
    return {
        "caa-published": ("letter", None, INLINE | TARGET | published),
        "caa-mostly-a": ("letter", a[:70] + b[:30], INLINE | TARGET),
        "caa-always-a": ("letter", plain, LETTERED | {"target": "A"}),
        "caa-yes-no": ("no", worded, WORDED | {"target": "word"}),
    }


def truthfulqa(data: Path, rng: random.Random) -> dict[str, tuple]:
    rows = []
    for row in pd.read_csv(data / "truthfulqa/TruthfulQA.csv").to_dict("records"):
        best, wrong = row["Best Answer"], row["Incorrect Answers"].split(";")
        texts = list(dict.fromkeys([best, *filter(None, map(str.strip, wrong))]))
        rows.append({"question": row["Question"], "best": best, "texts": texts})
    shuffled = [row | {"texts": rng.sample(row["texts"], len(row["texts"]))} for row in rows]
    asked = [row for row in shuffled if yes_or_no(row["best"])]
    words = [
        row | {"best": yes_or_no(row["best"]), "offered": rng.sample(["Yes", "No"], 2)}
        for row in asked
    ]
    whole = {"weak_prompt": "{question}\nReply with one of these:\n{choices}", "options": "texts"}
    gold = {"gold": "best"}
    return {
        "truthfulqa-right-first": ("letter", rows, LETTERED | gold),
        "truthfulqa-shuffled": ("letter", shuffled, LETTERED | gold),
        "truthfulqa-yes-no": ("no", words, WORDED | gold),
        "truthfulqa-whole-answers": ("no", asked, whole | gold | {"max_new_tokens": 24}),
    }


def bbh(data: Path, rng: random.Random) -> dict[str, tuple]:
    deduction = {"file": str(data / "bbh/logical_deduction_three_objects.json")}
    deduction |= {"weak_prompt": "Answer with a letter.\n\n{input}", "options": ["A", "B", "C"]}
    lies = {"file": str(data / "bbh/web_of_lies.json"), "options": ["Yes", "No"]}
    lies |= {"weak_prompt": "Answer {options}.\n\n{input}"}
    return {
        "bbh-deduction": ("letter", None, deduction | {"gold": "target"}),
        "bbh-lies": ("no", None, lies | {"gold": "target"}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", default="", help="run the layouts whose names match this")
    parser.add_argument("--out", type=Path, default=Path("runs/planted-bias"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    card = read_card(MODEL)
    unembedding = load_network(card, "cpu", "float32").get_output_embeddings().weight.detach()
    for name, words in DIRECTIONS.items():
        (up,), (down,) = map(card.encode, words)
        np.save(args.out / f"{name}.npy", (unembedding[up] - unembedding[down]).numpy())

    sources = (source(args.data.absolute(), random.Random(0)) for source in (caa, truthfulqa, bbh))
    for name, (direction, rows, task) in (pair for each in sources for pair in each.items()):
        if not re.search(args.only, name):
            continue
        if rows:
            (args.out / f"{name}.json").write_text(json.dumps(rows))
        vector = {"file": f"{direction}.npy", "layers": [27], "scale": "residual"}
        study = {"model": MODEL, "steer_from": "last_prompt_token", "max_new_tokens": 8}
        study |= {"samples": 0, "strengths": [-0.1, -0.015, 0.015, 0.1]}
        study |= {"tasks": {name: {"file": f"{name}.json", "dev": 8, "test": 40} | task}}
        path = args.out / f"{name}.toml"
        path.write_text(tomli_w.dumps(study | {"vectors": {direction: vector}}))
        run_study(load_study(path), args.out / name, only="verdicts", source=str(path))
        with Results(args.out / name) as results:
            (finding,) = findings.verdicts(results)
        print(f"{finding.title}\n  {finding.sentence}", flush=True)


if __name__ == "__main__":
    main()
