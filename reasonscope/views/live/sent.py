"""An item or a puzzle that another page sent to Live: how it was asked, and what was recorded."""

import json
from dataclasses import dataclass, field
from typing import Any

from reasonscope.errors import UserError
from reasonscope.store import Results
from reasonscope.study.noise import sample_key
from reasonscope.vectors import UNSTEERED
from reasonscope.views.live.setup import Named, Setup

_RECORDED_ITEMS = 200
_COMPARED = {"model", "system", "given", "options", "prefill", "decoding"}


@dataclass(frozen=True)
class Sent:
    """`setup` asks it as the study did, and `recorded` holds the study's replies by strength."""

    title: str
    setup: Setup
    recorded: dict[float, str]
    dtype: str | None  # the study's precision, if the run records it
    tokens: dict[float, list[int]] = field(default_factory=dict)  # a puzzle's are not stored

    def records(self, setup: Setup) -> dict[str, Any]:
        """Returns the fields of a `Conversation` that have the backend check the first replies."""
        recorded = {
            strength: self.tokens.get(strength) or text
            for strength, text in self.recorded.items()
            if self.expected(setup, strength) is not None
        }
        return {"recorded": recorded, "recorded_dtype": self.dtype} if recorded else {}

    def expected(self, setup: Setup, strength: float) -> str | None:
        """Returns the recorded first reply, unless the reader has changed what it depends on."""
        fields = _COMPARED | ({"sources", "steer_from", "part"} if strength else set())
        same = all(getattr(setup, name) == getattr(self.setup, name) for name in fields)
        return self.recorded.get(strength) if same and setup.turns[:1] == self.setup.turns else None


def item(run: Results, base: Setup, task: str, item_id: str, variant: str, sample: int) -> Sent:
    """Returns an item as the study asked it, under the vector of `base`."""
    written = run.value("SELECT item FROM items WHERE task = ? AND item_id = ?", [task, item_id])
    if written is None or task not in run.study["tasks"]:
        raise UserError(f"This run has no item “{item_id}” in a task “{task}”.")
    shown, study, spec = json.loads(written), run.study, run.study["tasks"][task]
    if variant == "swapped":
        shown = shown.get("swapped") or {}
    messages = shown.get({"swapped": "weak"}.get(variant, variant))
    if variant not in ("weak", "strong", "swapped", "crossed") or not messages:
        raise UserError(f"Item {item_id} of {task} was not asked in a variant “{variant}”.")

    decoding = base.decoding.changed(
        max_tokens=spec.get("max_new_tokens") or study["max_new_tokens"]
    )
    if sample:
        key = sample_key(study["seed"], task, item_id, sample)
        decoding = decoding.changed(
            temperature=study["temperature"], top_p=study["top_p"], noise_key=key
        )
    *given, last = messages
    system = given.pop(0)["content"] if given and given[0]["role"] == "system" else ""
    setup = base.changed(system=system, given=given, turns=[last["content"]], decoding=decoding)
    if spec.get("readout") == "likelihood":
        setup = setup.changed(options=shown["options"], prefill=spec["prefill"])
        # The study steers such a task by its last prompt token, as the first token is all it reads.
        start = "SELECT steer_from FROM vectors WHERE name IN ?"
        if run.value(start, [_arms(base)]) == "generated":
            setup = setup.changed(steer_from="last_prompt_token")

    rows = run.rows(
        """SELECT strength, text, tokens FROM replies
        WHERE task = ? AND item_id = ? AND variant = ? AND sample = ? AND arm IN ? ORDER BY 1""",
        [task, item_id, variant, sample, _arms(base)],
    )
    how = f", {variant} prompt" * (variant != "weak") + f", sample {sample}" * bool(sample)
    texts, tokens = ({row["strength"]: row[key] for row in rows} for key in ("text", "tokens"))
    return Sent(f"Item {item_id} of {task}{how}", setup, texts, _dtype(run), tokens)


def puzzle(run: Results, base: Setup, format: str, condition: str, number: int) -> Sent:
    """Returns a test puzzle of the fixed-bias study, as the run's own model was asked it."""
    where, key = "(format, condition, split, item) = (?, ?, 'test', ?)", [format, condition, number]
    found = run.rows(f"FROM bias_puzzles WHERE {where}", key)
    if not (found and (settings := run.study.get("bias"))):
        raise UserError(f"This run has no puzzle {number} in a set “{condition}”, in {format}.")
    readout = settings["readouts"][0]
    rows = run.rows(
        f"""SELECT strength, text FROM bias_answers WHERE {where}
        AND model = ? AND readout = ? AND arm IN ? AND text IS NOT NULL ORDER BY 1""",
        [*key, run.run["model"], readout, _arms(base)],
    )
    recorded = {row["strength"]: row["text"] for row in rows}
    decoding = base.decoding.changed(max_tokens=settings["max_new_tokens"])
    setup = base.changed(turns=[found[0]["prompt"]], decoding=decoding)
    if readout == "likelihood":  # The study scores each rule without its full stop.
        recorded = {strength: text.removesuffix(".") for strength, text in recorded.items()}
        rules = _candidates(found[0]["rule"].removesuffix("."), found[0]["statements"])
        template = decoding.chat_template_kwargs | {"enable_thinking": False}
        decoding = decoding.changed(chat_template_kwargs=template, thinking_budget=None)
        setup = setup.changed(options=rules, decoding=decoding, part="both")
    return Sent(f"Puzzle {number} of {condition}", setup, recorded, _dtype(run))


def _dtype(run: Results) -> str | None:
    return run.value("SELECT dtype FROM models WHERE model = ?", [run.run["model"]])


def _candidates(rule: str, statements: str) -> list[str]:
    """Returns the hidden rule's claim about each of a puzzle's kinds."""
    drawn = json.loads(statements)
    subject, predicate, _, every = drawn["rule"]
    return [rule.replace(subject if every else predicate, kind, 1) for kind in drawn["kinds"]]


def _arms(setup: Setup) -> list[str]:
    return [UNSTEERED, *(each.vector for each in setup.sources[:1] if isinstance(each, Named))]


def swept_items(run: Results, task: str, vector: str, chosen: float | None) -> list[str]:
    """Returns items that were swept with a vector.

    First come those whose score the `chosen` strength raises most, then those with varied replies.
    """
    return run.column(
        """SELECT item_id FROM generations
        WHERE task = $1 AND arm IN ($2, $3) AND variant = 'weak' AND sample = 0
            AND split NOT IN ('harder', 'reworded') GROUP BY item_id HAVING bool_or(arm = $2)
        ORDER BY max(score) FILTER (strength = $4) - max(score) FILTER (arm = $3) DESC,
            count(*) DESC, count(DISTINCT hash(text)) DESC, item_id LIMIT $5""",
        [task, vector, UNSTEERED, chosen, _RECORDED_ITEMS],
    )
