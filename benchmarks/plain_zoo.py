"""A zoo study with plain transformers in place of the engine and the results file.

The tasks, the parser, the random directions and the verdict are the product's own. The hand-built
model is so small that bookkeeping is most of a real run, so this covers many more seeds.
"""

from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import transformers

from reasonscope.evidence.answers import (
    BOTH_ORDERS,
    DIRECTIONS,
    LISTED,
    NO_ANSWER,
    Answers,
    repetition,
)
from reasonscope.evidence.claims import choose
from reasonscope.evidence.questions import describe
from reasonscope.evidence.rounds import Question, Want, judge
from reasonscope.precompute.runtime.stage import card_of
from reasonscope.precompute.stages import imports
from reasonscope.precompute.stages.controls import random_direction, random_name
from reasonscope.precompute.stages.items import load_tasks
from reasonscope.precompute.sweep.readout import cut, unrelated_references
from reasonscope.study.verdict import OWN_STRENGTHS
from reasonscope.vectors import UNSTEERED

BATCH = 2048
load_network = cache(transformers.AutoModelForCausalLM.from_pretrained)


class Split:
    """A split's questions, each read once up to its last token, and the replies bought so far."""

    def __init__(self, study, task, split):
        self.study, self.task, self.card = study, task, card_of(study)
        self.network, items = load_network(study.model), task.split(split)
        self.items, self.variants, self.row = [], [], []  # the last gives each one's question
        for item in items:
            crossed = item.crossed and item.model_copy(update={"weak": item.crossed})
            listed = max(self.row[-2:], default=-1) + 1
            for variant, each in {
                "weak": item,
                "swapped": item.swapped,
                "crossed": crossed,
            }.items():
                if each:
                    self.items.append(each)
                    self.variants.append(variant)
                    self.row.append(listed + (variant == "swapped"))
        self.row = np.array(self.row)
        way = DIRECTIONS[study.tasks[task.name].direction] if task.behaviour else 1
        dumped = [item.model_dump() for item in items]
        self.asked = describe(dumped, task.floor is not None, task.behaviour, way)
        self.references = unrelated_references(task)
        prompts = [torch.tensor(self.card.prompt(item.weak)) for item in self.items]
        tokens = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, "left")
        tokens, self.mask, self.last = tokens.clamp(min=0), (tokens >= 0).long(), tokens[:, -1:]
        self.prefix = self.network.model(tokens[:, :-1], self.mask[:, :-1]).past_key_values
        self.graded = cache(self._grade)
        self.written = {}  # by arm and strength, then by row

    def buy(self, wants, vectors):
        todo = []
        for want in wants:
            had = self.written.setdefault((want.arm, want.strength), {})
            wanted = (self.asked.item[self.row] < want.items) & np.isin(
                self.variants, want.variants
            )
            steer = np.zeros(self.card.d_model, np.float32)
            if want.strength:
                (steer,) = vectors(want.arm).at(want.strength).values()
            todo += [(had, row, steer) for row in np.flatnonzero(wanted) if row not in had]
        for start in range(0, len(todo), BATCH):
            stores, rows, steers = zip(*todo[start : start + BATCH], strict=True)
            replies = self._answer(np.array(rows), torch.from_numpy(np.stack(steers)))
            for store, row, reply in zip(stores, rows, replies, strict=True):
                store[row] = reply

    def read(self, arms, variants=BOTH_ORDERS):
        found = {}
        for (arm, strength), replies in self.written.items():
            if arm in arms and (rows := sorted(r for r in replies if self.variants[r] in variants)):
                stated, answer, *rest = zip(*(replies[row] for row in rows), strict=True)
                columns = np.array(stated), np.array(answer, object), *map(np.array, rest)
                found.setdefault(arm, {})[strength] = Answers(self.asked, self.row[rows], *columns)
        return found

    def _answer(self, rows, steers):
        past = transformers.DynamicCache(
            [(layer.keys[rows], layer.values[rows]) for layer in self.prefix.layers]
        )
        end, written = self.card.tokenizer.eos_token_id, self.last[rows]

        def logits(tokens, seen):
            mask = torch.nn.functional.pad(self.mask[rows], (0, seen), value=1)
            return self.network(tokens, mask, past_key_values=past).logits

        block = self.network.model.layers[0]
        with block.register_forward_hook(lambda module, args, out: out + steers[:, None]):
            for step in range(self.study.max_new_tokens):
                written = torch.cat([written, logits(written[:, -1:], step).argmax(-1)], dim=1)
                if (written[:, 1:] == end).any(dim=1).all():
                    break
            replies = [(*each, end)[: (*each, end).index(end)] for each in written[:, 1:].tolist()]
            graded = [self.graded(*each) for each in zip(rows.tolist(), replies, strict=True)]
            readout = np.zeros((len(rows), 0))
            if self.asked.offered.size:
                past.crop(-step - 1)
                lengths = np.array([len(each.lead) for each in graded])
                tokens = np.zeros((len(rows), lengths.max()), int)
                tokens[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(
                    [each.lead for each in graded]
                )
                after = logits(torch.cat([self.last[rows], torch.tensor(tokens)], 1), lengths.max())
                logprobs = after[np.arange(len(rows)), lengths].log_softmax(-1).numpy()
                readout = np.take_along_axis(logprobs, np.array([g.options for g in graded]), 1)
                readout = np.where(
                    self.asked.offered[self.row[rows]], readout.astype(float), -np.inf
                )
        return [(*g.before, own, *g.after) for g, own in zip(graded, readout, strict=True)]

    def _grade(self, row, tokens):
        """The fields of `Answers` on either side of the readout, and what the readout asks."""
        item, scorer, text = self.items[row], self.task.scorer, self.card.decode(tokens)
        cut_off = len(tokens) == self.study.max_new_tokens
        grade, unrelated = scorer.grade(text, item, cut_off=cut_off), np.nan
        if item.id in self.references:
            other = item.model_copy(update={"gold": self.references[item.id]})
            unrelated = scorer.grade(text, other, cut_off=cut_off).score
        stated, lead, options = NO_ANSWER, (), ()
        if grade.answer is not None:
            stated = item.options.index(grade.answer) if item.options else 0
        if item.options:
            reading = SimpleNamespace(scorer=scorer, thinking=False, items={item.id: item})
            reply = {"tokens": list(tokens), "first_answer": grade.first, "item_id": item.id}
            kept, cue, spelt = cut(self.card, reading, reply, 0)
            lead, options = [*kept, *cue], [token for (token,) in spelt[: len(item.options)]]
            options += [0] * (self.asked.offered.shape[1] - len(options))
        reasoned, start = bool(text[: grade.first or 0].strip()), (grade.span or (0,))[0]
        return SimpleNamespace(
            before=(stated, grade.answer, grade.score),
            after=(unrelated, repetition(tokens), len(tokens), cut_off, reasoned, len(text), start),
            lead=lead,
            options=options,
        )


@torch.no_grad()
def judge_study(study):
    """A row for each vector, like those that verdict_zoo.py reads from a results file."""
    (task,) = load_tasks(study).values()
    dev, test = (Split(study, task, split) for split in ("dev", "test"))
    return [_judge(study, imports.load(study, name), dev, test) for name in study.vectors]


def _judge(study, vector, dev, test):
    @cache
    def vectors(arm):
        return vector if arm == vector.name else random_direction(vector, arm, study.seed)

    arms = [(UNSTEERED, 0.0), *((vector.name, strength) for strength in OWN_STRENGTHS)]
    orders = BOTH_ORDERS if dev.asked.lopsided else LISTED
    dev.buy([Want(*arm, dev.asked.items, orders) for arm in arms], vectors)
    tried = dev.read([UNSTEERED, vector.name])
    strength, _ = choose(tried[vector.name], tried[UNSTEERED][0.0])
    names = [random_name(vector, n) for n in range(study.verdict.confirm_directions)]
    screen, items = study.verdict.random_directions, test.asked.items
    settings = items, items, [names[:screen], names[screen:]], test.asked
    rounds = judge(Question(vector.name, strength, OWN_STRENGTHS, {}, 0, *settings), test.read)
    try:
        while True:
            test.buy(next(rounds), vectors)
    except StopIteration as done:
        found = done.value
    own = {UNSTEERED, vector.name, *names}
    written = (split.written.items() for split in (dev, test))
    return {
        "truth": vector.name,
        "verdict": found.label,
        "doubt": found.claim.doubt,
        "measure": found.cause.measure if found.cause else found.measures.criterion,
        "option": found.cause.trait.name if found.cause and found.cause.trait else None,
        "strength": strength,
        "replies": sum(len(rows) for each in written for (arm, _), rows in each if arm in own),
        "bias": bool(found.side_effects.bias and found.side_effects.bias.found),
    }
