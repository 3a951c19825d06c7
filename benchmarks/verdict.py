"""The time to a verdict: one imported vector, whose claim is confirmed against every control.

    python benchmarks/verdict.py SHAPE_FOLDER --data FOLDER [--scales 1 10]

The prompts are JustLogic's, with 200 dev and 500 test items at a scale of 1. Random weights earn no
claim, so the outcomes are planted once the engine has done its work: each reply of 100 to 300
tokens is replaced by as many tokens of English and an answer, and its readout by one that agrees.
The vector raises accuracy by about ten points, and no random direction does. Only the verdict is
timed, so the study has no sampled replies, features, heads or spans.
"""

import argparse
import csv
import itertools
import json
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import tomli_w
import torch
from study import Clock, summarise

import reasonscope as rs
from reasonscope import cli
from reasonscope.backend.model import read_card
from reasonscope.evidence import verdict
from reasonscope.precompute.runtime.stage import number
from reasonscope.precompute.sweep import readout, replies

OPTIONS = ["TRUE", "FALSE", "UNCERTAIN"]
PROMPT = """Problem {number}. {paragraph}

Statement: {question}

Is the statement TRUE, FALSE or UNCERTAIN? Reason, and end with "Answer:" and your choice."""
SKILL, GAIN = 0.7, 0.4  # how far the right option's logit leads, and what the vector adds
MARK = 24  # a reply's first tokens, by which its readout is found


def write_study(args, folder, scale, table):
    splits = ["dev"] * round(200 * scale) + ["test"] * round(500 * scale)
    rows = [
        row | {"number": n, "split": split}
        for n, (row, split) in enumerate(zip(itertools.cycle(table), splits))
    ]
    (folder / "rows.json").write_text(json.dumps(rows))
    direction = np.random.default_rng(0).normal(size=read_card(str(args.shape)).d_model)
    rs.Vector({args.layer: direction / 1000}).save(folder / "vector.safetensors")
    task = {"file": "rows.json", "weak_prompt": PROMPT, "options": OPTIONS, "gold": "label"}
    study = {"model": str(args.shape.resolve()), "random_weights": True, "max_new_tokens": 512}
    study |= {"samples": 0, "features": {"enabled": False}}
    study["circuits"] = {"patch_items": 0, "span_items": 0}
    study["tasks"] = {"logic": task | {"split": "split", "dev": splits.count("dev")}}
    study["vectors"] = {"mine": {"file": "vector.safetensors"}}
    (folder / "study.toml").write_text(tomli_w.dumps(study))
    return folder / "study.toml"


def plant(card, table):
    """Replace what the sweep stores, and nothing of what it computes."""
    prose = np.concatenate([card.encode(row["paragraph"]) for row in table[:200]])
    endings = [card.encode_reply(f".\nAnswer: {option}") for option in OPTIONS]
    start, describe, score = replies._start, replies._describe, readout.option_logprobs
    planted, draws = {}, np.random.default_rng(0)

    def of_any_length(request, card, prompts):
        drafts = start(request, card, prompts)
        for draft, length in zip(drafts, draws.integers(100, 301, len(drafts)), strict=True):
            sampling = replace(draft.row.sampling, max_tokens=int(length), stop=frozenset())
            draft.row = replace(draft.row, sampling=sampling)
        return drafts

    def with_an_answer(request, cell, draft, card):
        item, strength, _ = cell
        place = int(re.search(r"\d+", request.prompts[item][-1]["content"])[0])
        own = np.random.default_rng(number(request.arm, *cell))
        logits = np.random.default_rng(place).normal(size=3) + 0.3 * own.normal(size=3)
        gain = GAIN * np.sign(strength) * (request.arm == "mine")
        logits[OPTIONS.index(table[place % len(table)]["label"].upper())] += SKILL + gain
        ending, first = endings[logits.argmax()], own.integers(len(prose) - 300)
        words = [*own.choice(prose, 4), *prose[first : first + len(draft.tokens) - 4 - len(ending)]]
        draft.tokens, draft.finish = [*map(int, words), *ending], "stop"
        planted[*draft.tokens[:MARK]] = torch.from_numpy(logits).log_softmax(0)
        return describe(request, cell, draft, card)

    def agreeing(engine, rows, options):
        found = zip(rows, score(engine, rows, options), strict=True)
        return [planted.get(tuple(row.reply[:MARK]), real) for row, real in found]

    replies._start, replies._describe = of_any_length, with_an_answer
    readout.option_logprobs = agreeing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder that shapes.py wrote")
    parser.add_argument("--data", type=Path, required=True, help="holds justlogic/")
    parser.add_argument("--scales", type=float, nargs="+", default=[1])
    parser.add_argument("--layer", type=int, default=13)
    args = parser.parse_args()
    with (args.data / "justlogic/validate_dataset.csv").open(encoding="utf-8") as file:
        wanted = "paragraph", "question", "label"
        table = [{key: row[key] for key in wanted} for row in csv.DictReader(file)]
    plant(read_card(str(args.shape)), table)
    with tempfile.TemporaryDirectory() as scratch, Clock() as clock:
        for scale in args.scales:
            study, out = write_study(args, Path(scratch), scale, table), Path(scratch, "run")
            clock.reset()
            cli.run(str(study), out)
            clock.lap("publishing")
            with rs.open(out) as results:
                if (found := results.value("SELECT verdict FROM verdicts")) != verdict.IMPROVES:
                    raise SystemExit(
                        f"The verdict is “{found}”, so controls may have been skipped."
                    )
                summarise(f"A verdict at a scale of {scale:g}", results, clock)
            shutil.rmtree(out)


if __name__ == "__main__":
    main()
