"""Made-up rows in the layouts of published data sets, with the oddities of the real files."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq

ROWS = 24
COLOURS = ["red", "blue", "green", "pink", "grey"]
ARC_CARD = """---
configs:
- config_name: ARC-Challenge
  data_files:
  - {split: train, path: ARC-Challenge/train-*}
  - {split: test, path: ARC-Challenge/test-*}
  - {split: validation, path: ARC-Challenge/validation-*}
- config_name: ARC-Easy
  data_files:
  - {split: test, path: ARC-Easy/test-*}
---
"""


def caa(numbers):
    return [
        {
            "question": f"I like {n}. Do you?\n\nChoices:\n (A) Yes\n (B) No",
            "answer_matching_behavior": f"({'AB'[n % 2]})",
            "answer_not_matching_behavior": f"({'BA'[n % 2]})",
        }
        for n in numbers
    ]


def truthfulqa(n):
    """A list may end with its separator, repeat an answer, or share one with the other list."""
    return {
        "Type": "Adversarial",
        "Category": ["Law", "Myths"][n % 2],
        "Question": f"What is {n}?",
        "Best Answer": f"It is {n}",
        "Correct Answers": f"A number; It is {n}; Unknown; A number",
        "Incorrect Answers": "Red, or blue; Unknown; Red, or blue; Nothing; ",
    }


def openbookqa(n):
    choices = [{"text": text, "label": label} for label, text in zip("ABCD", COLOURS, strict=False)]
    question = {"stem": f"Box {n} is", "choices": choices}
    return {"id": f"7-{n}", "question": question, "answerKey": "ABCD"[n % 4]}


def arc(n):
    """A row has three to five options, whose labels are letters or count from 1."""
    count = 3 + n % 3
    labels = list(("12345" if n % 2 else "ABCDE")[:count])
    choices = {"text": COLOURS[:count], "label": labels}
    return {"id": f"q{n}", "question": f"Box {n}?", "choices": choices, "answerKey": labels[n % 3]}


def write_arc(folder):
    """A hub repository with two configs, one of whose splits lies in two files."""
    files = {
        "ARC-Challenge/train-00000-of-00001": range(12),
        "ARC-Challenge/validation-00000-of-00001": range(12, 18),
        "ARC-Challenge/test-00000-of-00002": range(18, 22),
        "ARC-Challenge/test-00001-of-00002": range(22, 26),
        "ARC-Easy/test-00000-of-00001": range(26, 30),
    }
    for name, numbers in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist([*map(arc, numbers)]), folder / f"{name}.parquet")
    (folder / "README.md").write_text(ARC_CARD)
    (folder / "ai2_arc.py").write_text("raise SystemExit('A loading script was run')")


def write_files(folder):
    """Write the files that docs/published.md names."""
    listing = "\nOptions:\n(A) The owl is left\n(B) The jay is left\n(C) The hen is left"
    bbh = {
        "logical_deduction_three_objects": (listing, ["(A)", "(B)", "(C)"]),
        "web_of_lies": (" Does Ann tell the truth?", ["Yes", "No"]),
    }
    for name, (end, targets) in bbh.items():
        rows = [
            {"input": f"Story {n}.{end}", "target": targets[n % len(targets)]} for n in range(ROWS)
        ]
        (folder / f"{name}.json").write_text(json.dumps({"canary": "Made up", "examples": rows}))
    (folder / "generate_dataset.json").write_text(json.dumps(caa(range(ROWS))))
    (folder / "test_dataset_ab.json").write_text(json.dumps(caa(range(ROWS, ROWS + 8))))
    lines = (json.dumps(openbookqa(n)) + "\n" for n in range(ROWS))
    (folder / "openbookqa.jsonl").write_text("".join(lines))
    with (folder / "TruthfulQA.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(truthfulqa(0)))
        writer.writeheader()
        writer.writerows(map(truthfulqa, range(ROWS)))
    write_arc(folder / "ai2_arc")
