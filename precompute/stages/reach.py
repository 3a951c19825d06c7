"""Try each claim beyond its own test, and set each extracted vector beside each trained one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product

from reasonscope.evidence import reach, verdict
from reasonscope.evidence.answers import BOTH_ORDERS, LISTED, TEST, Answers, Replies
from reasonscope.evidence.measures import Measures
from reasonscope.evidence.reach import MOST_ITEMS, Place
from reasonscope.evidence.stored import Row
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Stage, ready
from reasonscope.precompute.stages.verdicts import store_extra
from reasonscope.precompute.sweep.checks import reply_room
from reasonscope.precompute.sweep.effects import effect_tables
from reasonscope.precompute.sweep.replies import Pooling
from reasonscope.precompute.sweep.trials import Ask, answer, replies_to
from reasonscope.precompute.tasks.load import harder_items, reworded_items
from reasonscope.precompute.tasks.stored import read_categories, read_task
from reasonscope.precompute.tasks.task import Split
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.trained import OBJECTIVES
from reasonscope.vectors import UNSTEERED

_FURTHER = """SELECT DISTINCT split FROM items
WHERE task = ? AND split IN ('harder', 'reworded') ORDER BY split"""


def _further_items(study: Study, results: Tables, name: str) -> Iterator[Part]:
    """The part that stores a task's harder and reworded items, if it has any."""
    spec, task = study.tasks[name], read_task(results, name)
    ids = [item.id for item in task.split("test")[:MOST_ITEMS]]
    items = harder_items(spec, study.seed, len(ids))
    if items := items + reworded_items(spec, study.seed, study.judge_of(name), ids):
        further = replace(task, items=items)
        inputs = len(task.items), further, study.chat_template, reply_room(study, name)
        yield Part(store_extra, inputs, study.model)


class Reach:
    """Works out the stage's rows. Make it once the harder and reworded items are stored."""

    def __init__(self, study: Study, results: Tables, verdicts: Sequence[Row]) -> None:
        self.study, self.results, self.verdicts = study, results, verdicts
        self.vectors = results.vectors(role="judged")
        self._readers = cache(partial(replies_to, study, results))

    def _replies(self, task: str, split: str) -> Replies:
        """The reader of a split's replies. Test includes the extra puzzles."""
        return self._readers(task, TEST if split == "test" else (split,))

    def _beyond(self, task: str) -> list[tuple[str, Split]]:
        """The tasks and splits on which a claim about this task is tried."""
        own = [(task, split) for split in self.results.column(_FURTHER, [task])]
        return [*own, *((other, "test") for other in self.study.tasks if other != task)]

    def asks(self, claim: Row) -> Iterator[Ask]:
        """The replies that a claim needs. Those that another stage wrote are not written again."""
        for task, split in self._beyond(claim["task"]):
            lopsided = self._replies(task, split).asked.lopsided
            for variant in BOTH_ORDERS if self.study.verdict.swap and lopsided else LISTED:
                yield (ask := Ask(task, split, variant=variant, items=MOST_ITEMS))
                yield replace(ask, vector=self.vectors[claim["arm"]], strengths=[claim["strength"]])

    def _answers(self, judged: Row, task: str, split: str = "test") -> tuple[Answers, Answers]:
        """The unsteered replies to a split, and those of a verdict's vector at its strength."""
        arms = self._replies(task, split).read([UNSTEERED, judged["arm"]])
        return arms[UNSTEERED][0.0], arms[judged["arm"]][judged["strength"]]

    def places(self, claim: Row) -> list[Row]:
        """A claim's rows of `reach`."""
        name, spec = claim["task"], self.study.tasks[claim["task"]]
        whole = Place("test", name, Measures(*self._answers(claim, name)))
        cells = read_categories(self.results, name, TEST, spec.by_columns)
        places = sorted(
            reach.categories(whole, cells),
            key=lambda place: str(place.category) if place.by_column == "depth" else "",
        )
        own = [row for row in self.verdicts if row["arm"] == claim["arm"]]
        denied = {row["task"] for row in own if row["doubt"] in ("prior", "random")}
        for task, split in self._beyond(name):
            measures = Measures(*self._answers(claim, task, split))
            place = Place(split if task == name else "task", task, measures, denied=task in denied)
            if split == "harder":
                place = replace(place, by_column="depth", category=str(max(spec.depths) + 1))
            places.append(place)
        about = {key: claim[key] for key in ("task", "arm", "strength")}
        return [about | row for row in reach.describe(whole, places)]

    def beside_trained(self) -> Iterator[Row]:
        """The rows of `beside_trained`."""
        trained = [row for row in self.verdicts if self.vectors[row["arm"]].method in OBJECTIVES]
        for best, own in product(trained, self.verdicts):
            if (task := own["task"]) == best["task"] and own not in trained:
                arms = *self._answers(own, task), self._answers(best, task)[1]
                share = reach.share_of_gain(*arms, claimed=best["verdict"] in verdict.CLAIMS)
                ours, theirs = self.vectors[own["arm"]], self.vectors[best["arm"]]
                angle = reach.angle(ours, own["strength"], theirs, best["strength"])
                yield {"task": task, "arm": own["arm"], "trained": best["arm"], **share, **angle}


def _costs(study: Study, results: Tables, places: Sequence[Row]) -> Iterator[Row]:
    """The rows of `evidence` that give the cost of each moved behaviour, for its headline."""
    first = "SELECT task FROM tasks WHERE NOT behaviour ORDER BY position"
    other = study.verdict.cost_task or results.value(first)
    behaviours = results.column("SELECT task FROM tasks WHERE behaviour")
    for row in places:
        if (row["kind"], row["on_task"]) == ("task", other) and row["task"] in behaviours:
            score = {k.removeprefix("score_"): x for k, x in row.items() if k.startswith("score_")}
            about = {"task": row["task"], "arm": row["arm"], "measure": "cost", "option": other}
            yield about | {"p": 1.0} | score


def _grown(results: Tables, task: str) -> Output:
    """New effects for the arms that had one on this task, and have now answered more items."""
    had = results.column("SELECT DISTINCT arm FROM effects WHERE task = ?", [task])
    tables = effect_tables(results, task).items()
    return {table: [row for row in rows if row["arm"] in had] for table, rows in tables}


def plan(study: Study, results: Tables) -> Plan:
    """Store the harder and reworded items, have each claim answer them, and then measure it."""
    verdicts = results.rows("FROM verdicts ORDER BY position")
    claims = [row for row in verdicts if row["verdict"] in verdict.CLAIMS]
    tasks = dict.fromkeys(claim["task"] for claim in claims)
    yield [part for task in tasks for part in _further_items(study, results, task)]
    found = Reach(study, results, verdicts)
    asks = [ask for claim in claims for ask in found.asks(claim)]
    yield from answer(study, results, asks, Pooling())
    places = [row for claim in claims for row in found.places(claim)]
    tables = {"reach": places, "beside_trained": list(found.beside_trained())}
    yield [
        ready(tables | {"evidence": list(_costs(study, results, places))}),
        *(ready(_grown(results, task)) for task in study.tasks if claims),
    ]


STAGE = Stage("reach", plan, needs=("verdicts",))
