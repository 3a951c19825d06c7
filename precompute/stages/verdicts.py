"""Weigh each vector's evidence, try more random directions where a claim is near, and judge."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from reasonscope import measures, verdict
from reasonscope.arms import UNSTEERED
from reasonscope.choice import read_answers
from reasonscope.measures import Answers, Evidence
from reasonscope.precompute.stage import Output, Plan, Stage, ready
from reasonscope.precompute.stages.controls import Case, add_random, cases, cost_task
from reasonscope.precompute.sweep import sweep
from reasonscope.stats import Comparison
from reasonscope.store import Tables
from reasonscope.study import Study

_CONTROLS = """
SELECT DISTINCT arm, kind, strength FROM choices JOIN vectors ON name = arm
WHERE choices.task = ? AND control_of IN ? AND kind <> 'layer_candidate'
ORDER BY kind = 'random', kind, length(arm), arm
"""

_COST = f"""
SELECT b.score AS old, a.score AS new, group_id
FROM generations a JOIN generations b USING (task, item_id, variant, sample)
JOIN items USING (task, item_id)
WHERE task = ? AND a.arm = ? AND a.strength = ? AND b.arm = '{UNSTEERED}'
    AND a.split = 'test' AND variant = 'weak' AND sample = 0
ORDER BY position
"""


@dataclass(frozen=True)
class Control:
    name: str
    kind: str
    strength: float
    answers: Answers


class Hearing:
    """One case's evidence on test."""

    def __init__(self, study: Study, results: Tables, case: Case, alpha: float) -> None:
        self.study, self.results, self.case, self.alpha = study, results, case, alpha
        pair = self._pair("weak")
        assert pair is not None
        self.before, self.after = pair
        self.criterion = verdict.criterion(self.before, case.behaviour)
        self.evidence = measures.weigh(*pair) | self._damage()
        if swapped := self._pair("swapped"):
            self.evidence |= measures.weigh_swap(pair, swapped)
        self.controls = self.read_controls()

    def _pair(self, variant: str) -> tuple[Answers, Answers] | None:
        case = self.case
        arms = read_answers(self.results, case.task, "test", [case.vector.name], variant)
        return (arms[UNSTEERED][0.0], arms[case.vector.name][case.strength]) if arms else None

    def _damage(self) -> Evidence:
        arm = [self.case.vector.name, self.case.strength]
        sql = "SELECT kl FROM divergences WHERE arm = ? AND strength = ? ORDER BY passage"
        kl = np.array(self.results.column(sql, arm))
        evidence = {"kl": measures.paired(np.zeros(len(kl)), kl, np.arange(len(kl)), (0, np.inf))}
        other = cost_task(self.study, self.results)
        if self.case.behaviour and other not in (None, self.case.task):
            columns = self.results.arrow(_COST, [other, *arm]).columns
            old, new, groups = (column.to_numpy() for column in columns)
            evidence["cost"] = measures.paired(old, new, groups)
        return evidence

    def read_controls(self) -> list[Control]:
        case, results = self.case, self.results
        rows = results.rows(_CONTROLS, [case.task, [case.vector.name, case.model.name]])
        arms = read_answers(results, case.task, "test", [row["arm"] for row in rows])
        strong = read_answers(results, case.task, "test", [], "strong").get(UNSTEERED, {})
        prompted = [Control(UNSTEERED, "strong_prompt", 0.0, each) for each in strong.values()]
        return prompted + [
            Control(row["arm"], row["kind"], row["strength"], arms[row["arm"]][row["strength"]])
            for row in rows
        ]

    def judge(self) -> tuple[verdict.Verdict, list[bool]]:
        """The verdict, and whether the vector beat each random direction."""
        behaviour = self.case.behaviour
        randoms = [control.answers for control in self.controls if control.kind == "random"]
        wins = verdict.wins(self.after, randoms, self.before, behaviour)
        max_kl = self.study.verdict.max_kl
        return verdict.judge(self.evidence, all(wins), self.alpha, behaviour, max_kl), wins

    def tables(self, position: int) -> Output:
        controls, before, after = self.controls, self.before, self.after
        found, wins = self.judge()
        change = self.evidence[self.criterion].change
        detectable, needed = verdict.sensitivity(change, len(after.items), self.alpha)
        options = _option_names(self.results, self.case.task, before.readout.shape[1])
        row = {
            "position": position,
            "strength": self.case.strength,
            "verdict": found.label,
            "criterion": self.criterion,
            "measure": found.measure,
            "option": None if found.option is None else options[found.option],
            "doubt": found.doubt,
            "items": len(after.items),
            "alpha": self.alpha,
            "directions": len(wins),
            "beaten": sum(wins),
            "fixed": int((after.score > before.score).sum()),
            "broken": int((after.score < before.score).sum()),
            "detectable": detectable,
            "items_needed": needed,
        }
        tables = {
            "verdicts": [row],
            "evidence": list(self._evidence_rows(options)),
            "controls": [self._control_row(n, control) for n, control in enumerate(controls)],
        }
        key = {"task": self.case.task, "arm": self.case.vector.name}
        return {name: [key | row for row in rows] for name, rows in tables.items()}

    def _evidence_rows(self, options: list[str]) -> Iterator[dict[str, Any]]:
        for measure, compared in self.evidence.items():
            if np.ndim(compared.change.value):
                for index, option in enumerate(options):
                    yield {"measure": measure, "option": option} | _figures(compared[index])
            else:
                other = cost_task(self.study, self.results) if measure == "cost" else None
                yield {"measure": measure, "option": other} | _figures(compared)

    def _control_row(self, position: int, control: Control) -> dict[str, Any]:
        answers = control.answers
        row = {
            "position": position,
            "control": control.name,
            "kind": control.kind,
            "strength": control.strength,
            "items": len(answers.items),
            "score": float(answers.score.mean()),
        }
        if self.criterion == "discrimination" and not answers.discriminates:
            return row  # it was tried on a few items, which share one right answer
        figures = _figures(
            measures.weigh_one(self.criterion, self.before.shared_with(answers), answers)
        )
        return row | {key: figures[key] for key in ("change", "change_low", "change_high")}


def _figures(compared: Comparison) -> dict[str, float | None]:
    after, change = compared.after, compared.change
    figures = {"before": compared.before.value, "p": change.p()}
    figures |= {"after": after.value, "after_low": after.low, "after_high": after.high}
    figures |= {"change": change.value, "change_low": change.low, "change_high": change.high}
    return {key: float(value) if np.isfinite(value) else None for key, value in figures.items()}


def _option_names(results: Tables, task: str, count: int) -> list[str]:
    """Where the options differ by row, only their places have a meaning across items."""
    sql = "SELECT DISTINCT options FROM items WHERE task = ? AND split = 'test'"
    sets = results.column(sql, [task])
    labels = [{options[n] for options in sets if n < len(options)} for n in range(count)]
    return [each.pop() if len(each) == 1 else f"option {n + 1}" for n, each in enumerate(labels)]


def plan(study: Study, results: Tables) -> Plan:
    judged = cases(results)
    hearings = [Hearing(study, results, case, verdict.LEVEL / len(judged)) for case in judged]
    if claims := [each.case for each in hearings if each.judge()[0].label in verdict.CLAIMS]:
        store, trials = add_random(study, results, claims, study.verdict.confirm_directions)
        yield [store]
        yield from sweep(study, results, trials)
        for hearing in hearings:
            hearing.controls = hearing.read_controls()
    yield [ready(hearing.tables(position)) for position, hearing in enumerate(hearings)]


STAGE = Stage("verdicts", plan, needs=("controls",))
