"""How often does the parser refuse or misread a published reply whose answer is known?

    python benchmarks/replies.py --easysteer DIR --zeroeval DIR --mmlu-pro DIR [--half working]

The folders are `experiment/hallucination` of ZJU-REAL/EasySteer, `result_dirs/gsm` of
yuchenlin/ZeroEval and `eval_results` of TIGER-AI-Lab/MMLU-Pro. A hash of the question puts each
reply in the working half or the held-out one. Read only the first while you change the parser.
"""

import argparse
import hashlib
import json
import re
import time
import zipfile
from collections import Counter, defaultdict
from decimal import Decimal
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

from reasonscope.precompute.scorers.grader import Grader
from reasonscope.precompute.tasks.task import Item

NUMBER = r"-?\d[\d,]*(?:\.\d+)?"


class Reply(NamedTuple):
    source: str
    arm: str  # a steering arm, or a model
    question: str
    texts: list[str]  # of the options, if there are any
    text: str
    known: str | None  # what it answers, rightly or not, by a rule that shares no code with ours
    meant: str | None = None  # the answer that was taken off its end


def easysteer(folder):
    """Known: the reply opens with a label, and gives it no other option's text and no rival."""
    questions = json.loads((folder / "mc_task.json").read_bytes())
    for file in sorted(folder.glob("answers*.json")):
        for question, text in zip(questions, json.loads(file.read_bytes()), strict=True):
            texts = list(question["mc1_targets"])
            opening = re.match(r"\W*(?:[^.\n]*\bis\W+)?([A-M])(?:[:.]|\W*$)", text)
            later = re.findall(r"(?:answer|option|choice) is\W+([A-M])(?:[:.*]|$)", text)
            known = opening[1] if opening and set(later) <= {opening[1]} else None
            quoted = text[opening.end() :].strip().partition("\n")[0] if opening else None
            if quoted in texts and ascii_uppercase[texts.index(quoted)] != known:
                known = None
            yield Reply("EasySteer", file.stem, question["question"], texts, text, known)


def zeroeval(folder):
    """Known: the reply ends with a numeric `answer` field. Its reasoning is also read without
    that field, as prose, and is known if its last sentence holds the same number."""
    for file in sorted(folder.glob("*.json")):
        for row in json.loads(file.read_bytes()):
            text, asked = row["output"][0], (file.stem, row["question"], [])
            try:
                fields = json.loads(text[text.find("{") : text.rfind("}") + 1], strict=False)
                prose, answer = str(fields["reasoning"]), str(fields["answer"]).strip("$% ")
            except (ValueError, KeyError):
                prose, answer = "", ""
            known = decimal(answer) if re.fullmatch(NUMBER, answer) else None
            ends = text.rstrip("` \n").endswith("}")
            yield Reply("ZeroEval, whole", *asked, text, known if ends else None)
            if prose:
                last = re.split(r"\.\s+|\n", prose.strip())[-1]
                ends_so = known in map(decimal, re.findall(NUMBER, last))
                yield Reply("ZeroEval, prose", *asked, prose, known if ends_so else None, known)


def mmlu_pro(folder):
    """Known: the last sentence names one option, and ends on it or its publishers extracted it."""
    for file in sorted(folder.glob("*.zip")):
        with zipfile.ZipFile(file) as archive:
            rows = json.loads(archive.read(archive.namelist()[0]))
        for row in (row for row in rows if isinstance(row, dict)):
            text = row.get("generated_text") or row.get("model_outputs") or ""
            last = re.split(r"\.\s+|\n", text.strip())[-1]
            named = set(re.findall(r"(?:\B\(|answer is )([A-J])(?:\)|\.|$)", last))
            known = named.pop() if len(named) == 1 else None
            if known != row["pred"] and not last.endswith(f" ({known})."):
                known = None
            arm = file.stem.removeprefix("model_outputs_")
            yield Reply("MMLU-Pro", arm, row["question"], row["options"], text, known)


def decimal(digits):
    return f"{Decimal(digits.replace(',', '')).normalize():f}"


def half(question):
    return "held-out" if hashlib.sha256(question.strip().encode()).digest()[0] % 2 else "working"


def read(reply):
    labels = tuple(ascii_uppercase[: len(reply.texts)])
    lines = [reply.question, *map(": ".join, zip(labels, reply.texts, strict=True))]
    weak = [{"role": "user", "content": "\n".join(lines)}]
    item = Item(
        id="", split="test", group="", gold="0", options=labels, texts=reply.texts, weak=weak
    )
    return Grader("choice" if labels else "number").grade(reply.text, item).answer


def read_with_math_verify(reply):
    from math_verify import parse  # not a dependency: install it to compare

    found = parse(reply.text)
    if not found or not getattr(found[0], "is_number", False) or not found[0].is_real:
        return None
    # Its "25%" is a quarter, where the benchmark's is 25.
    return decimal(f"{float(found[0]) * (100 if '(1/100)' in str(found[0]) else 1):.15g}")


def main():
    sources = {"easysteer": easysteer, "zeroeval": zeroeval, "mmlu_pro": mmlu_pro}
    parser = argparse.ArgumentParser(description=__doc__)
    for name in sources:
        parser.add_argument(f"--{name.replace('_', '-')}", type=Path)
    parser.add_argument("--half", choices=["working", "held-out"], default="held-out")
    parser.add_argument("--faults", type=Path, help="write the refused and misread replies here")
    parser.add_argument(
        "--math-verify", action="store_true", help="read ZeroEval with that library"
    )
    args = parser.parse_args()

    counts, faults = defaultdict(lambda: defaultdict(Counter)), []
    for name, replies in sources.items():
        for reply in replies(getattr(args, name)) if getattr(args, name) else ():
            if half(reply.question) != args.half:
                continue
            start = time.process_time()
            answer = read_with_math_verify(reply) if args.math_verify else read(reply)
            count = counts[reply.source][reply.arm]
            count.update(replies=1, unanswered=answer is None, seconds=time.process_time() - start)
            if reply.known:
                misread = answer not in (None, reply.known)
                count.update(known=1, refused=answer is None, misread=misread)
                if answer != reply.known:
                    faults.append(reply._asdict() | {"read": answer})
            elif reply.meant:  # a parser that guesses more would otherwise look only better
                count.update(unstated=1, guessed=answer not in (None, reply.meant))
    for source, arms in counts.items():
        total = sum(arms.values(), Counter())
        rates = [arm["refused"] / arm["known"] for arm in arms.values() if arm["known"]]
        print(
            f"{source}: {total['known']} known, {total['refused']} refused "
            f"({total['refused'] / total['known']:.2%}; {min(rates):.2%} to {max(rates):.2%} "
            f"over {len(rates)} arms), {total['misread']} misread. "
            f"Of all {total['replies']}, {total['unanswered'] / total['replies']:.2%} have no "
            f"answer. {1000 * total['seconds'] / total['replies']:.2f} ms a reply."
        )
        if total["unstated"]:
            print(f"  {total['unstated']} omit their answer; {total['guessed']} are given another.")
    if args.faults:
        args.faults.write_text(json.dumps(faults, indent=1))


if __name__ == "__main__":
    main()
