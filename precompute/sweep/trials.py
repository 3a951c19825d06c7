"""The one sweep. Every stage that tries a vector on a task only adds arms to it.

`sweep` and `answer` are pieces of a plan, to `yield from`. Replies that the plan can already see
are not written again, so a stage that needs "sweep" shares its unsteered baselines. Each task has a
lane, and so has each share of its items or, where those are few, of its vectors.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, product
from typing import Any

from reasonscope.backend.rows import Sampling
from reasonscope.errors import UserError
from reasonscope.evidence.answers import Replies
from reasonscope.evidence.claims import choose
from reasonscope.evidence.rounds import CURVE_ITEMS
from reasonscope.precompute.runtime.stage import Part, Plan, chunks, ready
from reasonscope.precompute.sweep.checks import longest_reply
from reasonscope.precompute.sweep.effects import effect_tables, first_token_notes
from reasonscope.precompute.sweep.option_scores import OptionsRequest, items_a_part, score_options
from reasonscope.precompute.sweep.option_tokens import as_question
from reasonscope.precompute.sweep.readout import readout_parts
from reasonscope.precompute.sweep.replies import Pooling, Request, write
from reasonscope.precompute.sweep.scoring import only_reported, score_parts
from reasonscope.precompute.sweep.variants import conversation
from reasonscope.precompute.tasks.stored import read_task
from reasonscope.precompute.tasks.task import Item, Split, Task
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.core import Thinking
from reasonscope.vectors import UNSTEERED, Vector

ITEMS_A_PART = {"train": 128, "dev": 32, "test": 32, "extra": 32, "harder": 32, "reworded": 32}
LANES = 4  # for a split. Each costs a few queries, and only the last one's grading holds up the GPU
LANE_ROWS = 256  # fewer are graded in less time than another lane's queries take


@dataclass(frozen=True)
class Trial:
    """A vector to try on a task."""

    vector: Vector
    task: str
    strengths: Sequence[float] | None = None  # the study's
    at: float | None = None  # test this strength, without a choice on dev
    curve: bool = False  # test every strength, not only the chosen one
    sampled: bool = False  # test the chosen one under Sampling@k too
    items: int | None = None  # only the first of each split
    test: bool = True  # False: stop after the choice


@dataclass(frozen=True)
class Ask:
    """Replies to write: items x strengths x samples. Sample 0 is greedy."""

    task: str
    split: Split
    vector: Vector | None = None
    strengths: Sequence[float] = (0.0,)
    variant: str = "weak"
    samples: Sequence[int] = (0,)
    items: int | None = None
    read: bool = True  # whether a verdict or a choice needs the readouts of the greedy ones

    @property
    def arm(self) -> str:
        return self.vector.name if self.vector else UNSTEERED


def sweep(study: Study, results: Tables, trials: Sequence[Trial], also: Sequence[Ask] = ()) -> Plan:
    """Choose each trial's strength on dev, then test it. `also` is asked in the same batches."""
    lanes = []
    for name in study.tasks:
        own, asks = [t for t in trials if t.task == name], [a for a in also if a.task == name]
        if own or asks:
            lanes.append(_sweep_task(study, results, read_task(results, name), own, asks))
    yield lanes


def answer(study: Study, results: Tables, asks: Sequence[Ask], pooling: Pooling) -> Plan:
    """Write and score these replies, with no choice of strength and no effects."""
    lanes = []
    for name in dict.fromkeys(ask.task for ask in asks):
        task = read_task(results, name)
        for split in dict.fromkeys(ask.split for ask in asks):
            own = [ask for ask in asks if (ask.task, ask.split) == (name, split)]
            lanes += _lanes(study, results, task, own, pooling)
    yield lanes


def replies_to(study: Study, results: Tables, task: str, splits: Sequence[str]) -> Replies:
    """A reader of the replies to these splits of a task, which knows what counts as better."""
    return Replies(results, task, splits, study.tasks[task].direction, only_reported(study, task))


def dev_replies(study: Study, results: Tables, task: str) -> Replies:
    return replies_to(study, results, task, ["dev"])


def without_dev(study: Study, trial: Trial) -> Trial:
    """The trial at its one strength, for a task that has no dev items to choose among several."""
    if trial.at is not None:
        return trial
    strengths = {float(s) for s in trial.strengths or study.strengths if s}
    if len(strengths) != 1:
        raise UserError(
            f"Task {trial.task} has no dev items to choose a strength for {trial.vector.name}: "
            "give it one strength, or give the task a dev split."
        )
    return replace(trial, at=strengths.pop())


def asks_on_dev(
    study: Study, trials: Sequence[Trial], also: Sequence[Ask], lopsided: bool
) -> list[Ask]:
    """What a sweep asks on dev. If one order of the options is `lopsided`, it asks both."""
    asks = [ask for ask in also if ask.split == "dev"]
    for trial in trials:
        if trial.at is None:
            asks += _with_baseline(trial, "dev", trial.strengths or study.strengths)
    return asks + [
        replace(ask, variant="swapped") for ask in asks if study.verdict.swap and lopsided
    ]


def asks_on_test(study: Study, trial: Trial, strength: float) -> list[Ask]:
    """What a sweep asks on test, once the trial's strength is chosen."""
    asks = []
    if trial.curve:
        curve = trial.strengths or study.strengths
        asks += _with_baseline(replace(trial, items=CURVE_ITEMS), "test", curve)
    asks += _with_baseline(trial, "test", [strength])
    if trial.sampled and study.tasks[trial.task].readout == "generation":
        asks += _with_baseline(trial, "test", [strength], range(1, study.samples + 1))
    return asks if trial.test else []


def _sweep_task(
    study: Study, results: Tables, task: Task, trials: Sequence[Trial], also: Sequence[Ask]
) -> Plan:
    replies = dev_replies(study, results, task.name) if task.split("dev") else None
    if replies:
        dev = asks_on_dev(study, trials, also, replies.asked.lopsided)
        yield _lanes(study, results, task, dev, Pooling())
    else:
        trials = [without_dev(study, trial) for trial in trials]

    chosen = _choices(results)
    new = [trial for trial in trials if (trial.task, trial.vector.name) not in chosen]
    yield [ready({"choices": _choose(replies, new)})]

    chosen, test = _choices(results), [ask for ask in also if ask.split == "test"]
    for trial in trials:
        strength = chosen[trial.task, trial.vector.name] if trial.at is None else trial.at
        test += asks_on_test(study, trial, strength)
    yield _lanes(study, results, task, test, Pooling())
    # On a likelihood task, steering always reaches the first token.
    tried = [trial.vector for trial in trials if task.readout == "generation"]
    notes = first_token_notes(study, results, task, tried)
    yield [ready(effect_tables(results, task.name) | {"notes": notes})]


def _choose(replies: Replies | None, trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """Rows of `choices`."""
    arms = replies.read([UNSTEERED, *(trial.vector.name for trial in trials)]) if replies else {}
    rows = []
    for trial in trials:
        row = {"task": trial.task, "arm": trial.vector.name}
        if replies and trial.at is None:
            strength, measures = choose(arms[trial.vector.name], arms[UNSTEERED][0.0])
            main = measures.main
            value = abs(main.change.value) if replies.asked.behaviour else main.after.value
            rows.append(
                row | {"strength": strength, "criterion": measures.criterion, "value": value}
            )
        else:
            rows.append(row | {"strength": trial.at, "criterion": "given"})
    return rows


def _choices(results: Tables) -> dict[tuple[str, str], float]:
    return {(row["task"], row["arm"]): row["strength"] for row in results.rows("FROM choices")}


def _with_baseline(
    trial: Trial, split: Split, strengths: Sequence[float], samples: Sequence[int] = (0,)
) -> list[Ask]:
    unsteered = Ask(trial.task, split, samples=samples, items=trial.items)
    read = split == "dev" or trial.curve or trial.vector.role == "control"
    return [unsteered, replace(unsteered, vector=trial.vector, strengths=strengths, read=read)]


def _lanes(
    study: Study, results: Tables, task: Task, asks: Sequence[Ask], pooling: Pooling
) -> list[Plan]:
    """The asks share one split. A block is the items of a part."""
    if not asks:
        return []
    items = task.split(asks[0].split)
    items = items[: max(ask.items or len(items) for ask in asks)]
    scored = task.readout == "likelihood"
    blocks = chunks(items, items_a_part(task) if scored else ITEMS_A_PART[asks[0].split])
    shares = chunks(blocks, max(1, math.ceil(len(blocks) / LANES)))
    # A likelihood task's arms stay in one lane, where they share the layers under their edits.
    groups = _groups(asks, len(items), 1 if scored else LANES // max(1, len(shares)))
    return [_measure(study, results, task, *each, pooling) for each in product(shares, groups)]


def _groups(asks: Sequence[Ask], n_items: int, most: int) -> list[list[Ask]]:
    """Share the asks among lanes. Those of one arm stay together, as they may repeat each other."""
    steered = [ask for ask in asks if ask.vector]
    rows = sum(
        min(a.items or n_items, n_items) * len(a.strengths) * len(a.samples) for a in steered
    )
    arms = list(dict.fromkeys(ask.arm for ask in steered))
    count = max(1, min(most, len(arms), rows // LANE_ROWS))
    group_of = {arm: n * count // len(arms) for n, arm in enumerate(arms)}
    return [[ask for ask in asks if group_of.get(ask.arm, 0) == group] for group in range(count)]


def _measure(
    study: Study,
    results: Tables,
    task: Task,
    blocks: Sequence[Sequence[Item]],
    asks: Sequence[Ask],
    pooling: Pooling,
) -> Plan:
    yield _reply_parts(study, results, task, blocks, asks, pooling)
    yield score_parts(study, results, task)
    if asks[0].split != "train" and task.readout == "generation":
        arms = {ask.arm: ask.vector for ask in asks if ask.read}
        yield readout_parts(study, results, task, blocks, arms) if arms else []


def _reply_parts(
    study: Study,
    results: Tables,
    task: Task,
    blocks: Sequence[Sequence[Item]],
    asks: Sequence[Ask],
    pooling: Pooling,
) -> list[Part]:
    """A part holds one vector's arms, so a new vector leaves the others' keys alone. Parts on the
    same items are neighbours with one label, so they run together and share their prompts."""
    had = results.arrow(
        """SELECT variant, arm, item_id, strength, sample FROM replies
        WHERE task = ? AND arm IN ? AND item_id IN ?""",
        [task.name, list({ask.arm for ask in asks}), [item.id for item in chain(*blocks)]],
    )
    seen = set(zip(*had.to_pydict().values(), strict=True))
    thinking = study.thinking
    if thinking.separate and not pooling.layers:  # so that a change of pooling leaves sweeps alone
        thinking = Thinking(budget=thinking.budget, steer=thinking.steer)
    greedy = Sampling(longest_reply(study, task.name))
    sampled = Sampling(greedy.max_tokens, study.temperature, study.seed, study.top_p)
    place = {item.id: n for n, item in enumerate(task.split(asks[0].split))}
    scored, prefill = task.readout == "likelihood", study.tasks[task.name].prefill
    by_items: dict[str, list[Part]] = defaultdict(list)
    for ask, block in product(asks, blocks):
        items = [item for item in block if ask.items is None or place[item.id] < ask.items]
        prompts = {item.id: text for item in items if (text := conversation(item, ask.variant))}
        strengths = sorted({float(s) for s in ask.strengths if s}) if ask.vector else [0.0]
        for is_sampled, samples in groupby(sorted(ask.samples), bool):
            cells = [
                (item, strength, sample)
                for sample, item, strength in product(samples, prompts, strengths)
                if (ask.variant, ask.arm, item, strength, sample) not in seen
            ]
            if not cells or (scored and is_sampled):
                continue
            seen.update((ask.variant, ask.arm, *cell) for cell in cells)
            label = str((task.name, ask.variant, block[0].id))
            about = task.name, ask.split, ask.variant, ask.vector
            request: Request | OptionsRequest
            if scored:
                asked = {
                    i.id: as_question(i, ask.variant, prefill) for i in items if i.id in prompts
                }
                request = OptionsRequest(*about, asked, cells, study.chat_template)
            else:
                sampling = sampled if is_sampled else greedy
                request = Request(
                    *about, prompts, cells, sampling, study.chat_template, thinking, pooling
                )
            work = score_options if scored else write
            by_items[label].append(
                Part(work, request, study.model, len(cells), packed=True, prompts=label)
            )
    return list(chain(*by_items.values()))
