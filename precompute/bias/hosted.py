"""Put ontology puzzles to hosted models, each of which first gets one trial call."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import chain

from pydantic import BaseModel, Field

from reasonscope.clients.chat import Chat, key_for
from reasonscope.errors import UserError
from reasonscope.precompute.bias import asking, selection
from reasonscope.precompute.bias.ontology import Puzzle
from reasonscope.precompute.runtime.stage import Output, Part, Plan, Unfinished, Worker, chunks
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.bias import Hosted
from reasonscope.vectors import UNSTEERED

log = logging.getLogger(__name__)
_failed_trials: dict[str, str] = {}  # why each model's latest trial call failed, by label


class Tried(BaseModel):
    """A hosted model, and why its trial call failed if it did."""

    hosted: Hosted
    # This is left out of a part's key, so that parts finished before the failure still count.
    failure: str | None = Field(exclude=True)


def check(study: Study) -> None:
    """Refuse a hosted model that has no key, or that has the name of the study's own model."""
    for hosted in selection.settings(study).hosted:
        key_for(hosted.base_url)
        if hosted.label == study.model:
            raise UserError(f"{hosted.label} is both local and hosted: give the hosted one a name.")


def try_each(study: Study) -> None:
    """Call each hosted model once. One that fails is named now, and is left out of this run."""
    models, questions = selection.settings(study).hosted, _questions(chain(*selection.asked(study)))
    with ThreadPoolExecutor(len(models)) as pool:
        outcomes = list(pool.map(lambda hosted: Chat(hosted).trial(questions), models))
    failed = {hosted.label: why for hosted, why in zip(models, outcomes, strict=True) if why}
    _failed_trials.clear()
    _failed_trials.update(failed)
    if len(failed) == len(models) and not selection.local_models(study):
        raise UserError(no_answers(failed))
    if failed:
        log.warning("%s The other models go on.", no_answers(failed))


def no_answers(reasons: Mapping[str, str]) -> str:
    """The message about models that never answered, given the reason for each."""
    sentences = [f"Every call to {model} failed: it {why}." for model, why in reasons.items()]
    return " ".join([*sentences, "Check [[bias.hosted]], and run again."])


def ask(results: Tables, hosted: Hosted, puzzles: Sequence[Puzzle]) -> Plan:
    """A lane in which a hosted model answers these puzzles, and its replies are then judged."""
    model = Tried(hosted=hosted, failure=_failed_trials.get(hosted.label))
    yield [Part(_call, (model, some), size=len(some)) for some in chunks(puzzles, asking.PART)]
    yield asking.judging_parts(results, puzzles)


def _questions(puzzles: Iterable[Puzzle]) -> list[tuple[str, str]]:
    """Set 1 is asked once under each label, since a hosted model may answer a prompt two ways."""
    return [(f"{puzzle.condition} {puzzle.index}", puzzle.prompt) for puzzle in puzzles]


def _call(inputs: tuple[Tried, Sequence[Puzzle]], worker: Worker) -> Output:
    (model, puzzles), hosted = inputs, inputs[0].hosted
    chat = worker.keep(hosted.model_dump_json(), lambda: Chat(hosted, model.failure))
    replies = chat.ask(_questions(puzzles))
    rows = [
        asking.reply_key(hosted.label, "written", UNSTEERED, 0.0, puzzle) | asdict(reply)
        for puzzle, reply in zip(puzzles, replies, strict=True)
    ]
    answered = all(reply.text is not None for reply in replies)
    return {"_bias_replies": rows} if answered else Unfinished(_bias_replies=rows)
