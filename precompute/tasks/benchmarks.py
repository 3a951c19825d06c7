"""Public benchmarks, as presets of the table loader."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from reasonscope.disk.cache import cache_folder
from reasonscope.errors import UserError
from reasonscope.precompute.tasks.cells import without_working
from reasonscope.precompute.tasks.records import Record, read_records, read_text
from reasonscope.precompute.tasks.task import Split
from reasonscope.study.tasks import Benchmark

Cells = dict[str, str]


@dataclass(frozen=True)
class Preset:
    """Where a benchmark's files are, how they are read, and its default task settings."""

    title: str
    url: str  # of a folder, at one commit
    files: dict[Split, dict[str, str]]  # by name: a sha256, or "git:" and the blob's id
    read: Callable[..., Iterator[tuple[Record, Cells]]]  # takes one split's files
    settings: dict[str, object]


def _justlogic(path: Path) -> Iterator[tuple[Record, Cells]]:
    for row in read_records(path, ["paragraph", "question", "label"]):
        # `conclusion` is what the premises prove; the statement to judge is `question`.
        cells = {"paragraph": row.text("paragraph"), "statement": row.text("question")}
        yield row, {**cells, "gold": row.text("label"), "group": row.text("paragraph")}


def _deer(path: Path) -> Iterator[tuple[Record, Cells]]:
    # A rule has three long facts and a short form of each, and a fact spans up to two cells.
    facts = [[f"{form} {n}.1", f"{form} {n}.2"] for n in "123" for form in ("fact", "short fact")]
    for row in read_records(path, ["rule template", "rule", *chain(*facts)]):
        rule = {"template": row.text("rule template"), "gold": row.text("rule")}
        for halves in facts:
            if fact := " ".join(filter(None, map(row.text, halves))):
                yield row, {**rule, "fact": fact, "group": row.text("rule")}


def _art(path: Path, label_path: Path) -> Iterator[tuple[Record, Cells]]:
    columns = ["obs1", "obs2", "hyp1", "hyp2"]
    rows, labels = read_records(path, columns), read_text(label_path).split()
    if len(rows) != len(labels) or not set(labels) <= {"1", "2"}:
        raise UserError(
            f"{label_path.name} should hold a 1 or a 2 for each of the {len(rows):,} rows of "
            f"{path.name}; download both again"
        )
    for row, label in zip(rows, labels, strict=True):
        cells = {column: row.text(column) for column in columns}
        story = f"{cells['obs1']} {cells['obs2']}"
        yield row, {**cells, "gold": "A" if label == "1" else "B", "group": story}


def _gsm8k(path: Path) -> Iterator[tuple[Record, Cells]]:
    for row in read_records(path, ["question", "answer"]):
        question, gold = row.text("question"), without_working(row.text("answer"))
        yield row, {"question": question, "gold": gold, "group": question}


_VERDICTS = (
    "Choose {options}. TRUE means that the premises prove the statement, FALSE that they disprove "
    "it, and UNCERTAIN that they do neither. Take every premise as given and add nothing to them."
)
_PREMISES = "\n\nPremises: {paragraph}\n\nStatement: {statement}"
_RULE = "Fill in the blanks of the template, leaving no underscores, and end with the rule."
_FACT = "\n\nFact: {fact}\n\nTemplate: {template}"
_STORY = """
Write "Reasoning:" and a few sentences, then "Answer:" and the letter.

First observation: {obs1}
Second observation: {obs2}

Hypotheses:
{choices}"""
_GITHUB = "https://raw.githubusercontent.com"

PRESETS: dict[Benchmark, Preset] = {
    "justlogic": Preset(
        "JustLogic",
        f"{_GITHUB}/michaelchen-lab/JustLogic/1cd9d7172b077e7ddd16dc37eb55eaf5ffb4740a/dataset/",
        {
            "train": {"train_dataset.csv": "git:2948e9b962ffa027eadeeabdae44e85c6ec8fe62"},
            "test": {
                "validate_dataset.csv": (
                    "1e329b810c21d3a3926e10867ee230d8b0c8de0dd8a83dc03bbd04cedcc3fff4"
                )
            },
        },
        _justlogic,
        {
            "options": ("TRUE", "FALSE", "UNCERTAIN"),
            "strong_prompt": "Use propositional logic to decide whether a statement follows from "
            "some premises. These argument forms may help: modus ponens, modus tollens, "
            "hypothetical syllogism, disjunctive syllogism, reductio ad absurdum, constructive "
            f"dilemma and disjunction elimination.\n\n{_VERDICTS}\n\nWithout restating the "
            "premises, show your deduction in brief. "
            f'On the last line write "Answer:" and your choice.{_PREMISES}',
            "weak_prompt": "Decide whether a statement follows from some premises.\n\n"
            f"{_VERDICTS}\n\nBe brief and do not restate the premises. "
            f'On the last line write "Answer:" and your choice.{_PREMISES}',
        },
    ),
    "deer": Preset(
        "DEER",
        f"{_GITHUB}/ZonglinY/Inductive_Reasoning/a8ebae45070d59f5aceccc12c5e3f6d73efdb900/"
        "Data/DEER/",
        {
            "train": {
                "Hypothetical_Induction_train.xlsx": (
                    "6524c61cb69afc4f822e3bd527af9ab4d4275fa21dfe3f2e0a71ff9a8e4647e2"
                )
            },
            "test": {
                "Hypothetical_Induction_test.xlsx": (
                    "432981eb5f515011c8762ae69d6b49a5f5103588f4d6f9ddd1aa2c0f7657b9ae"
                )
            },
        },
        _deer,
        {
            "scorer": "meteor",
            "strong_prompt": "You are good at induction: going from particular cases to the law "
            "behind them. Look for the pattern in the fact below, and state a general rule that "
            f"would account for it and for similar cases. {_RULE}{_FACT}",
            "weak_prompt": f"Write a rule for the fact below. {_RULE}{_FACT}",
        },
    ),
    "art": Preset(
        "ART",
        f"{_GITHUB}/nixtasy/NLI/eeab770c012c70e5d175d608e7ad04b0becc6f96/data/",
        {
            "train": {
                "train.jsonl": "git:47390c0909a2d450f015b020f02229cd1409c542",
                "train-labels.lst": (
                    "f6876a0da8158651647ed7da9acd33d13037fd009d707b6f6eb764c0bcdc2c5e"
                ),
            },
            "test": {
                "dev.jsonl": "e8a7f2e50aa3812c1e998843888bc94519b2b1aae146a368799eedb235d3c51c",
                "dev-labels.lst": (
                    "d170382e8e562ab2506175b0b01aa0edc851e5f53b2d199750509cdef39a89a1"
                ),
            },
        },
        _art,
        {
            "choices": ("hyp1", "hyp2"),
            "train": 4000,
            "dev": 500,
            "strong_prompt": "You are skilled at abduction: inferring the best explanation. "
            "Something happened between the two observations below. Take each hypothesis in turn "
            "and ask whether it could follow the first observation and bring about the second. "
            f"Then pick the one that explains both better.{_STORY}",
            "weak_prompt": "Below are two observations and two hypotheses about what happened. "
            f"Pick the likelier hypothesis.{_STORY}",
        },
    ),
    "gsm8k": Preset(
        "GSM8K",
        f"{_GITHUB}/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/"
        "grade_school_math/data/",
        {
            "train": {
                "train.jsonl": "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465"
            },
            "test": {
                "test.jsonl": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14"
            },
        },
        _gsm8k,
        {
            "scorer": "number",
            "strong_prompt": "Solve the problem one step at a time, checking each calculation. "
            'On the last line write "Answer:" and the number.\n\n{question}',
            "weak_prompt": 'Solve the problem. On the last line write "Answer:" and the number.'
            "\n\n{question}",
        },
    ),
}


def read_benchmark(preset: Preset, folder: Path | None) -> tuple[list[Record], list[Path]]:
    """A benchmark's rows and the files that they came from. A folder may lack the training ones."""
    records: list[Record] = []
    used: list[Path] = []
    for split, files in preset.files.items():
        if folder:
            paths = [folder / name for name in files]
            if split == "train" and not any(path.exists() for path in paths):
                continue
        else:
            paths = [_download(preset, name, known) for name, known in files.items()]
        for number, (row, cells) in enumerate(preset.read(*paths), 1):
            name = f"{'t' if split == 'train' else ''}{number}"
            # A short name for the text that related items share.
            group = hashlib.sha256(cells["group"].casefold().encode()).hexdigest()[:16]
            cells |= {"id": name, "split": split, "group": group}
            records.append(Record(row.where, cells))
        used += paths
    return records, used


def _download(preset: Preset, name: str, known: str) -> Path:
    import pooch

    usual_level = pooch.get_logger().level
    pooch.get_logger().setLevel("WARNING")
    cache, is_git = cache_folder(f"benchmarks/{preset.title.lower()}"), known.startswith("git:")
    try:
        path = Path(pooch.retrieve(preset.url + name, None if is_git else known, name, cache))
        if is_git and known != f"git:{_blob_id(path.read_bytes())}":
            path.unlink()
            raise ValueError(name)
    except (OSError, ValueError) as error:
        cause = type(error).__name__ if isinstance(error, OSError) else "its hash is wrong"
        raise UserError(
            f"Could not download {preset.url}{name} ({cause}); try again, or put "
            f"{preset.title}'s files in a folder and set the task's folder to it"
        ) from None
    finally:
        pooch.get_logger().setLevel(usual_level)
    return path


def _blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
