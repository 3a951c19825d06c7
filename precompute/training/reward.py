"""The objective "reward": the policy gradient of a scorer, on replies that the engine samples."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from reasonscope.backend.engine import Engine
from reasonscope.backend.rows import Row, Sampling
from reasonscope.backend.steering import steering_edits
from reasonscope.backend.training.blocks import Example, Reply
from reasonscope.backend.training.loss import Labels, stack
from reasonscope.backend.training.trainer import Batch, Gradient, Trainer
from reasonscope.evidence.stats import Array
from reasonscope.precompute.runtime.stage import number
from reasonscope.precompute.sweep.replies import Draft, complete
from reasonscope.precompute.training.job import Job, Prompted


class Reward:
    """Each vector writes its own samples, and moves towards those that beat their item's mean."""

    def __init__(self, job: Job, trainer: Trainer, others: Sequence[Batch], engine: Engine) -> None:
        assert job.scoring
        self._job, self._scoring, self._trainer, self._engine = job, job.scoring, trainer, engine
        self._batches = job.batches(job.train)
        trainer.keep(others, len(job.placements))

    def gradient(self, batch: int, step: int, weights: Tensor, vectors: Tensor) -> Gradient:
        """Minus the mean reward on a batch, and its gradient, for the job's `vectors`."""
        job, prompts = self._job, self._batches[batch]
        # The gradient is that of the model's own distribution, so it is sampled as it is.
        samplings = [
            [
                Sampling(self._scoring.max_tokens, 1.0, number(job.seed, step, each.item.id, n))
                for n in range(job.spec.samples)
            ]
            for each in prompts
        ]
        drafts, rewards = self._write(prompts, samplings, weights)
        gradients = []
        for n, vector in enumerate(vectors.tolist()):
            own = rewards[n]
            if job.shuffled:
                own = job.rng("rewards", step, vector).permuted(own, axis=1)
            gradients.append(self._towards(prompts, drafts[n], own, weights[n : n + 1]))
        return Gradient(torch.cat(gradients) / len(prompts), -_mean(rewards).to(weights))

    def check(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """For each vector: minus the mean reward of its greedy dev replies, and their score."""
        greedy = [[Sampling(self._scoring.max_tokens)]] * len(self._job.dev)
        reward = _mean(self._write(self._job.dev, greedy, weights)[1])
        return -reward, self._scoring.sign * reward

    def _write(
        self, prompts: Sequence[Prompted], samplings: list[list[Sampling]], weights: Tensor
    ) -> tuple[Array, Array]:
        """The replies and their rewards, both [vector, item, sample]. An unscored one has NaN."""
        job, scoring, drafts = self._job, self._scoring, []
        for own in weights.cpu():
            vector = job.vector(own, job.layers)
            edits = steering_edits(vector, 1.0, job.steered.part)
            for each, some in zip(prompts, samplings, strict=True):
                drafts += [Draft(Row(each.prompt, (), how, edits), vector, 1.0) for how in some]
        complete(self._engine, drafts, scoring.thinking)
        shape = len(weights), len(prompts), len(samplings[0])
        decode, items = self._engine.card.decode, np.indices(shape)[1].flat
        replies = [
            (item, decode(draft.tokens), draft.finish == "length")
            for item, draft in zip(items, drafts, strict=True)
        ]
        distinct = list(dict.fromkeys(replies))
        asked = [(prompts[item].item, text, cut_off) for item, text, cut_off in distinct]
        graded = scoring.grader.grade_all(asked, scoring.in_thought)
        grades = dict(zip(distinct, graded, strict=True))
        scores = np.array([grades[reply].score for reply in replies], float)
        return np.array(drafts, object).reshape(shape), scoring.sign * scores.reshape(shape)

    def _towards(
        self, prompts: Sequence[Prompted], drafts: Array, rewards: Array, weights: Tensor
    ) -> Tensor:
        """One vector's gradient, summed over the items. Those whose samples tie cost no pass."""
        examples, advantages = [], []
        for each, written, own in zip(prompts, drafts, rewards, strict=True):
            scored = ~np.isnan(own)
            if len(set(own[scored])) > 1:
                totals = defaultdict[Reply, float](float)  # equal replies share one pass
                # A reward less the mean of the other samples' is an unbiased advantage.
                shares = (own[scored] - own[scored].mean()) / (scored.sum() - 1)
                for draft, share in zip(written[scored], shares, strict=True):
                    reply = self._job.steered.written(draft.tokens, draft.finish, draft.thought)
                    totals[reply._replace(tokens=tuple(reply.tokens))] += share
                examples.append(Example(each.prompt, list(totals)))
                advantages.append(totals.values())
        if not examples:
            return torch.zeros_like(weights)
        labels = stack([Labels.of(list(chain(*advantages)))], weights.device)
        return self._trainer.gradient(self._trainer.batch(examples), labels, weights).weights


def _mean(rewards: Array) -> Tensor:
    """Each vector's mean reward, over the replies that have one."""
    return torch.tensor(rewards, dtype=torch.float32).flatten(1).nanmean(1).nan_to_num()
