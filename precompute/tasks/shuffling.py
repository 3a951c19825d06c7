"""Put each question's options in a seeded order, so that an answer's place tells nothing."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from reasonscope.precompute.tasks.moving import bare, find_listing, refer_to_each_other, singles_out
from reasonscope.precompute.tasks.records import column_key
from reasonscope.precompute.tasks.table import Layout, Question
from reasonscope.precompute.tasks.templates import fields

ONE_PLACE_ROWS = 20  # with fewer rows, chance may put every answer in one place


def shuffle_options(
    questions: list[Question], layout: Layout, seed: int
) -> tuple[list[Question], str]:
    """Return the questions, shuffled if the task calls for it, and a sentence on what was done."""
    spec = layout.spec
    places = {q.options.index(q.answers[0]) for q in questions if q.options}
    one_place = bool(spec.gold) and len(places) == 1 and len(questions) >= ONE_PLACE_ROWS
    why = " The source puts every right answer in the same place." * (one_place and not spec.wrong)
    if not (spec.wrong or spec.shuffle or (one_place and spec.shuffle is None)):
        return questions, why
    moved = [_shuffled(question, layout, seed) for question in questions]
    if not (count := sum(map(bool, moved))):
        return questions, f"{why} The options cannot be moved, so they were not shuffled."
    stuck = f"; rows in which they cannot be moved: {len(moved) - count:,}"
    note = f"{why} Options are shuffled{stuck * (count < len(moved))}."
    return [new or old for new, old in zip(moved, questions, strict=True)], note


def _shuffled(question: Question, layout: Layout, seed: int) -> Question | None:
    """The question with its options in a new order, or None if that could change its meaning."""
    options, record = question.options, question.record
    right = options.index(question.answers[0])
    if not layout.spec.wrong and _relies_on_order(question, layout):
        return None

    def order(texts: Sequence[str]) -> list[int]:
        """Each text draws its own rank, so the order in which the row lists them does not count."""
        draws = [f"shuffle/{seed}/{question.gist.hex()}/{text}" for text in texts]
        ranks = [hashlib.sha256(draw.encode(errors="replace")).digest() for draw in draws]
        return sorted(range(len(texts)), key=ranks.__getitem__)

    if texts := question.texts:
        shown = "\n".join([*layout.shown(record), *(turn["content"] for turn in question.history)])
        tied = refer_to_each_other(texts, options) or singles_out(shown, options)
        # An order that we made ourselves, with the right answer first, can never stay.
        if (tied or not layout.lists_texts) and not (layout.spec.wrong or layout.scores_texts):
            return None
        new = order(texts)
        answer = options[new.index(right)]
        return replace(question, texts=tuple(texts[n] for n in new), answers=(answer,))
    if listing := layout.listing(question, options):
        for column in sorted(layout.asked - layout.list_columns):
            own = find_listing(record.text(column), options, ())
            if listing.movable and own and own.texts == listing.texts:
                new = order(own.texts)
                cells = record.cells | {column: own.with_texts([own.texts[n] for n in new])}
                answer = own.labels[new.index(own.labels.index(options[right]))]
                return replace(question, record=replace(record, cells=cells), answers=(answer,))
        return None
    if not (layout.asked & {"options", "choices"} or layout.list_columns):
        return None  # the prompt's own text gives their order, if anything does
    # Words mean the same in any order. Letters stand for something that we have not found.
    if all(len(bare(option)) == 1 for option in options) or refer_to_each_other(options, ()):
        return None
    return replace(question, options=tuple(options[n] for n in order(options)))


def _relies_on_order(question: Question, layout: Layout) -> bool:
    """Whether a prompt shows a cell that would keep the old order: a listing, or a label's hint."""
    record, hints = question.record, fields(layout.spec.strong_prompt) - layout.asked
    if question.texts and "choices" in (layout.asked & record.cells.keys()) - layout.list_columns:
        return True
    gold = column_key(layout.gold_column or "")
    if gold in hints and record.text(gold) not in question.texts:
        return True
    return singles_out("\n".join(map(record.text, hints - layout.list_columns)), question.options)
