"""A training in rounds. Each is a part from one saved state to the next, so it can resume."""

from dataclasses import dataclass
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from reasonscope.backend.engine import Engine
from reasonscope.backend.training.adam import Adam
from reasonscope.backend.training.trainer import Trainer
from reasonscope.errors import UserError
from reasonscope.precompute.runtime.stage import Output, Worker
from reasonscope.precompute.sweep.neutral import residual_norms
from reasonscope.precompute.training.job import Job
from reasonscope.precompute.training.neutral import KL_EVERY, neutral_batches
from reasonscope.precompute.training.ranking import Ranking
from reasonscope.precompute.training.reward import Reward
from reasonscope.vectors import vector_rows

_PLACE = "training"
# These are saved only where a vector acts, or a search of all layers would save their square.
_SPARSE = ("weights", "mean", "square", "best")


@dataclass
class State(Adam):
    """The optimiser's state, and each vector's best check on dev so far."""

    acts: Tensor  # [vector, layer]: whether the vector acts there
    norms: Tensor  # [layer]: the residual stream's
    best: Tensor  # [vector, layer, d_model]
    best_loss: Tensor  # [vector]
    best_step: Tensor  # [vector]
    waited: Tensor  # [vector]: checks since the best
    unsteered_loss: Tensor  # [vector]

    @classmethod
    def first(cls, job: Job, engine: Engine) -> Self:
        """Every vector starts at zero."""
        norms = residual_norms(engine, job.template, job.layers)
        adam = Adam.at_zero(job.placements, norms, engine.card.d_model, job.spec.learning_rate)
        step, waited, loss = torch.zeros(3, len(job.placements))
        layers = adam.step_sizes[..., 0] > 0, torch.tensor([*norms.values()])
        tensors = *vars(adam).values(), *layers, adam.weights, loss + torch.inf, step, waited, loss
        return cls(*(each.to(engine.device, copy=True) for each in tensors))

    @classmethod
    def loaded(cls, saved: bytes, device: torch.device) -> Self:
        """The state that `saved` gave."""
        found = safetensors.torch.load(saved)
        for name in _SPARSE:
            whole = torch.zeros(*found["acts"].shape, found[name].shape[-1])
            found[name] = whole.index_put((found["acts"],), found[name])
        return cls(**{name: x.to(device) for name, x in found.items()})

    def saved(self) -> bytes:
        """The state as the content of a safetensors file."""
        tensors = vars(self) | {name: getattr(self, name)[self.acts] for name in _SPARSE}
        return safetensors.torch.save({name: x.cpu() for name, x in tensors.items()})


class Session:
    """What a job's rounds share on one machine: above all, its prompts' keys and values."""

    def __init__(self, job: Job, engine: Engine) -> None:
        self.job, self.device = job, engine.device
        ranked = () if job.scoring else (*job.train, *job.dev)
        # Padding a batch to its longest prompt adds about a half.
        kept_tokens = sum(len(each.example.prompt) for each in ranked) * 3 // 2
        self.trainer = trainer = Trainer(engine, job.layers, kept_tokens, job.longest)
        try:
            texts = neutral_batches(engine.card, job.template, job.steered.steer_from)
            self._neutral = [trainer.batch(each) for each in texts]
            given = job, trainer, self._neutral
            self.objective = Reward(*given, engine) if job.scoring else Ranking(*given)
        except BaseException:
            trainer.close()
            raise

    def fit(self, state: State, steps: range, vectors: Tensor) -> Tensor:
        """Take these steps with some of the vectors. Returns their mean training loss."""
        job, losses = self.job, []
        for step in steps:
            weights = state.weights[vectors]
            found, loss = self.objective.gradient(job.batch_at(step), step, weights, vectors)
            if job.spec.kl_weight and step % KL_EVERY == 0:
                text = self._neutral[step // KL_EVERY % len(self._neutral)]
                found += (
                    KL_EVERY * job.spec.kl_weight * self.trainer.divergence(text, weights).weights
                )
            state.step(step, torch.zeros_like(state.weights).index_copy_(0, vectors, found))
            losses.append(loss)
        if not state.weights.isfinite().all():
            raise UserError(
                f"Training {job.name} overflowed. Lower its learning_rate, or if the model is in "
                'float16, set dtype = "bfloat16" or "float32".'
            )
        return torch.stack(losses).mean(0)

    def check(self, state: State, step: int, vectors: Tensor) -> dict[str, Tensor]:
        """Measure some of the vectors on dev, and keep each one's best weights."""
        weights = state.weights[vectors]
        loss, score = (each.to(self.device) for each in self.objective.check(weights))
        better = loss < state.best_loss[vectors]
        state.waited[vectors] = (state.waited[vectors] + 1) * ~better
        improved = vectors[better]
        state.best[improved], state.best_loss[improved] = weights[better], loss[better]
        state.best_step[improved] = step
        state.step_sizes[state.waited >= self.job.spec.patience] = 0
        length = (weights.norm(dim=-1) / state.norms).sum(-1)
        return {"dev_loss": loss, "dev_score": score, "length": length}


def advance(inputs: tuple[Job, str, int, bytes | None], worker: Worker) -> Output:
    """Take a job from a state, or from its start, to one of its checks.

    The inputs are the job, its digest, the check's index and the state. The output has the next
    state, or after the last round the vectors.
    """
    job, key, index, saved = inputs
    engine, checks, output = worker.engine, job.checks, dict[str, Any]()
    state = State.loaded(saved, engine.device) if saved else State.first(job, engine)
    session, finished = worker.keep(_PLACE, lambda: Session(job, engine), key), True
    try:
        vectors = (state.waited < job.spec.patience).nonzero()[:, 0]
        rows = [] if saved or job.shuffled else _unsteered(session, state)
        steps = range(1 + [0, *checks][index], 1 + checks[index])
        loss = session.fit(state, steps, vectors)
        if not job.shuffled:
            measured = session.check(state, checks[index], vectors) | {"train_loss": loss}
            rows += _rows(job, checks[index], vectors.tolist(), measured)
        finished = index + 1 == len(checks) or bool((state.waited >= job.spec.patience).all())
    finally:
        if finished:
            worker.keep(_PLACE, lambda: None)
            session.trainer.close()
    if finished:
        output = _controls(job, state) if job.shuffled else _result(job, state, checks[index])
    following = {"job": key, "round": index, "state": None if finished else state.saved()}
    return output | {"training": rows, "_training_states": [following]}


def _unsteered(session: Session, state: State) -> list[dict[str, Any]]:
    """The rows of `training` before the first step, when all the vectors are the same."""
    count = len(state.weights)
    loss, score = (each.expand(count) for each in session.objective.check(state.weights[:1]))
    state.unsteered_loss.copy_(loss)
    measured = {"dev_loss": loss, "dev_score": score, "length": torch.zeros(count)}
    return _rows(session.job, 0, list(range(count)), measured)


def _rows(
    job: Job, step: int, vectors: list[int], measured: dict[str, Tensor]
) -> list[dict[str, Any]]:
    about = {"vector": job.name, "step": step, "epoch": step / job.steps_an_epoch}
    columns = {"train_loss": [None] * len(vectors)} | {k: x.tolist() for k, x in measured.items()}
    return [
        about | {"layer": _layer(job, vector)} | {name: x[n] for name, x in columns.items()}
        for n, vector in enumerate(vectors)
    ]


def _layer(job: Job, vector: int) -> int | None:
    return own[0] if len(own := job.placements[vector]) == 1 else None


def _result(job: Job, state: State, steps: int) -> dict[str, Any]:
    """The vector that did best on dev, at its best check."""
    n = int(state.best_loss.argmin())
    if not state.best[n].any():
        cause = (
            "all the samples of each item had the same score. Raise samples, or use other items"
            if job.scoring
            else 'no steered position comes before an answer. Set steer_from = "last_prompt_token"'
        )
        return {"notes": [no_vector(job.name, cause)]}
    vector = job.vector(state.best[n].cpu(), job.placements[n], seen=job.seen)
    about = {"vector": job.name, "objective": job.spec.objective, "task": job.spec.task}
    about |= {"contrast": job.spec.contrast}
    figures = {"items": len(job.train), "dev_items": len(job.dev), "layer": _layer(job, n)}
    figures |= {"step": int(state.best_step[n]), "steps": steps}
    message = f"Training did not improve {job.name} on dev. Try other layers or more train items."
    note = {"kind": "no_dev_gain", "message": message}
    return {
        "vectors": vector_rows([vector]),
        "trained_vectors": [about | figures],
        "notes": [note] * bool(state.best_loss[n] >= state.unsteered_loss[n]),
    }


def no_vector(name: str, cause: str) -> dict[str, str]:
    """The row of `notes` for a training that gave nothing."""
    return {"kind": "not_trained", "message": f"{name} has no vector: {cause}."}


def _controls(job: Job, state: State) -> dict[str, Any]:
    about = {"role": "control", "kind": "shuffled", "parent": job.name}
    controls = [
        job.vector(weights, layers, name=f"{job.name}/shuffled-{n + 1}", **about)
        for n, (weights, layers) in enumerate(zip(state.weights.cpu(), job.placements, strict=True))
    ]
    return {"vectors": vector_rows(controls)}
