"""Judge each vector on each of its tasks, writing the replies that the verdicts ask for."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from reasonscope.evidence import tables, verdict
from reasonscope.evidence.answers import LISTED, TEST, Curve
from reasonscope.evidence.measures import Measures
from reasonscope.evidence.rounds import Judgement, Question, Want, judge
from reasonscope.evidence.side_effects import divergence
from reasonscope.evidence.stats import Comparison
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, Worker, ready
from reasonscope.precompute.stages.controls import (
    Case,
    cases,
    random_direction,
    random_name,
    random_sources,
)
from reasonscope.precompute.stages.items import store_task
from reasonscope.precompute.sweep.checks import reply_room
from reasonscope.precompute.sweep.effects import effect_tables
from reasonscope.precompute.sweep.replies import Pooling
from reasonscope.precompute.sweep.trials import Ask, Trial, answer, replies_to, sweep
from reasonscope.precompute.tasks.load import load_task
from reasonscope.precompute.tasks.stored import read_task
from reasonscope.precompute.tasks.task import Task
from reasonscope.precompute.training.plans import shuffled_controls
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import UNSTEERED, Vector, vector_rows

TEST_BUDGET = 2000

_CONTROLS = """
SELECT DISTINCT arm, kind, strength FROM choices JOIN vectors ON name = arm
WHERE choices.task = ? AND parent IN ? AND role = 'control' ORDER BY kind, arm
"""


def most_items(study: Study, task: str, planned: int) -> int:
    """The most test items that a verdict on this task may use."""
    spec = study.tasks[task]
    if not spec.puzzles:
        return planned
    budget = spec.test_budget or spec.test or TEST_BUDGET
    return max(planned, min(budget, study.limit or budget))


class TaskVerdicts:
    """A task's verdicts go through their rounds together, so that they share their batches."""

    def __init__(self, study: Study, results: Tables, task: str, judged: Sequence[Case]) -> None:
        self.study, self.results, self.task = study, results, task
        self.replies = replies_to(study, results, task, TEST)
        self.planned = self.replies.asked.items
        self.vectors = {case.vector.name: case.vector for case in judged}
        self.sources: dict[str, Vector] = {}  # what each random direction is a turn of
        self.questions = {case.vector.name: self._question(case) for case in judged}
        self.judgements: dict[str, Judgement] = {}

    def plan(self) -> Plan:
        rounds = {name: judge(question, self._read) for name, question in self.questions.items()}
        while rounds:
            wants: list[Want] = []
            for name, verdict_rounds in list(rounds.items()):
                try:
                    wants += next(verdict_rounds)
                except StopIteration as done:
                    self.judgements[name] = done.value
                    del rounds[name]
            yield from self._draw(max((want.items for want in wants), default=0))
            yield from answer(self.study, self.results, list(self._asks(wants)), Pooling())
        yield [ready(effect_tables(self.results, self.task))]

    def _read(self, arms: Sequence[str], variants: Sequence[str]) -> Mapping[str, Curve]:
        """Extra puzzles bring a new reader, so the rounds cannot hold on to one."""
        return self.replies.read(arms, variants)

    def _question(self, case: Case) -> Question:
        settings = self.study.verdict
        sources = random_sources(self.study, self.results, case)
        other_layers = {}
        # A refinement whose weights won on dev was the best of several, so it meets more rivals.
        won = "SELECT count(*) FROM weight_choice HAVING max(position) FILTER (chosen) > 0"
        picks = self.results.value(won) if case.vector.kind == "complementary" else None
        for index in range(settings.directions * (picks or 1)):
            arms = [(random_name(source, index), source, size) for source, size in sources]
            self.sources |= {arm: source for arm, source, _ in arms}
            other_layers[arms[0][0]] = {arm: size for arm, _, size in arms[1:]}
        names = list(other_layers)
        return Question(
            vector=case.vector.name,
            strength=case.strength,
            strengths=case.strengths,
            kl=_divergences(self.results, case.vector.name),
            max_kl=settings.max_kl,
            items=self.planned,
            budget=most_items(self.study, self.task, self.planned),
            directions=[names[: settings.random_directions], names[settings.random_directions :]],
            swap=settings.swap,
            asked=self.replies.asked,
            other_layers=other_layers,
        )

    def _draw(self, items: int) -> Plan:
        """More puzzles. They have their own split, so that every arm's test items stay the same."""
        if items <= (drawn := self.replies.asked.items):
            return
        study, spec = self.study, self.study.tasks[self.task]
        longer = spec.model_copy(update={"train": 0, "dev": 1, "test": items})
        puzzles = load_task(self.task, longer, study.seed).split("test")[drawn:]
        task = read_task(self.results, self.task)
        extra = replace(
            task, items=[each.model_copy(update={"split": "extra"}) for each in puzzles]
        )
        inputs = len(task.items), extra, study.chat_template, reply_room(study, self.task)
        yield [Part(store_extra, inputs, study.model)]
        self.replies = replies_to(study, self.results, self.task, TEST)

    def _asks(self, wants: Sequence[Want]) -> Iterator[Ask]:
        strengths: dict[tuple[str, int, str], list[float]] = defaultdict(list)
        for want in wants:
            for variant in want.variants:
                strengths[want.arm, want.items, variant].append(want.strength)
        for (arm, items, variant), own in strengths.items():
            yield Ask(self.task, "test", self._vector(arm), own, variant, items=items)
            if (extra := items - self.planned) > 0:
                yield Ask(self.task, "extra", self._vector(arm), own, variant, items=extra)

    def _vector(self, arm: str) -> Vector | None:
        """A random direction is made when it is first wanted."""
        if arm != UNSTEERED and arm not in self.vectors:
            self.vectors[arm] = random_direction(self.sources[arm], arm, self.study.seed)
        return self.vectors.get(arm)

    def output(self, case: Case, position: int) -> Output:
        name = case.vector.name
        judgement = self.judgements[name]
        rows = tables.describe(self.questions[name], judgement, self._controls(case))
        rows["verdicts"][0]["position"] = position
        key = {"task": self.task, "arm": name}
        return {table: [key | row for row in own] for table, own in rows.items()}

    def _controls(self, case: Case) -> list[tables.Control]:
        """Those that decide nothing."""
        rows = self.results.rows(_CONTROLS, [self.task, [case.vector.name, case.parent.name]])
        arms = self.replies.read([UNSTEERED, *(row["arm"] for row in rows)], LISTED)
        strong = self.replies.read([UNSTEERED], ["strong"]).get(UNSTEERED, {})
        found = [(UNSTEERED, "strong_prompt", 0.0, each) for each in strong.values()]
        found += [(arm, kind, at, arms[arm][at]) for arm, kind, at in map(dict.values, rows)]
        return [
            tables.Control(name, kind, strength, Measures(arms[UNSTEERED][0.0], answers))
            for name, kind, strength, answers in found
        ]


def store_extra(inputs: tuple[int, Task, dict[str, Any], int], worker: Worker) -> Output:
    """The first input counts the items that the task has so far."""
    rows = store_task(inputs, worker)["items"]
    return {"items": [row | {"position": inputs[0] + row["position"]} for row in rows]}


def _divergences(results: Tables, vector: str) -> dict[float, Comparison]:
    rows = results.rows(
        """SELECT strength, list(kl ORDER BY passage) AS kl FROM divergences
        WHERE arm = ? GROUP BY strength""",
        [vector],
    )
    return {row["strength"]: divergence(np.array(row["kl"])) for row in rows}


def plan(study: Study, results: Tables) -> Plan:
    judged = cases(results)
    tasks = {
        task: TaskVerdicts(study, results, task, [case for case in judged if case.task == task])
        for task in dict.fromkeys(case.task for case in judged)
    }
    yield [each.plan() for each in tasks.values()]

    # These cannot change a verdict, so they are asked only where there is a claim to explain.
    claims = [c for c in judged if tasks[c.task].judgements[c.vector.name].label in verdict.CLAIMS]
    for name in dict.fromkeys(c.vector.name for c in claims if c.vector.kind == "trained"):
        yield from shuffled_controls(study, results, name)
    trials = {
        (vector.name, case.task): Trial(vector, case.task, case.strengths)
        for vector in results.vectors(kind=["shuffled", "mean_difference"]).values()
        for case in claims
        if vector.parent == case.parent.name
    }
    yield from sweep(study, results, list(trials.values()))

    used = {name: vector for each in tasks.values() for name, vector in each.vectors.items()}
    randoms = [vector for vector in used.values() if vector.kind == "random"]
    yield [
        ready({"vectors": vector_rows(randoms)}),
        *(ready(tasks[case.task].output(case, position)) for position, case in enumerate(judged)),
    ]


STAGE = Stage("verdicts", plan, needs=("controls",))
