"""How far steering moves the model's predictions on neutral text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from reasonscope.backend.analysis.likelihood import reply_kl
from reasonscope.backend.steering import steering_edits
from reasonscope.evidence.side_effects import breaks_down, divergence
from reasonscope.precompute.runtime.stage import Output, Part, Worker
from reasonscope.precompute.sweep.neutral import PASSAGES, neutral_rows
from reasonscope.precompute.sweep.option_tokens import likelihood_start
from reasonscope.precompute.sweep.trials import Trial
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.vectors import Vector

OVERFLOW = 1e4  # stands in for the divergence of a model that steering drove past its precision


def divergence_parts(study: Study, results: Tables, trials: Sequence[Trial]) -> list[Part]:
    """Returns the parts that measure these trials' strengths, but for those that are stored."""
    stored = results.rows("SELECT DISTINCT arm, strength FROM divergences")
    seen, parts = {tuple(row.values()) for row in stored}, []
    for trial in trials:
        vector = trial.vector
        if study.tasks[trial.task].readout == "likelihood":
            vector = replace(vector, steer_from=likelihood_start(vector.steer_from))
        for strength in trial.strengths or study.strengths:
            if (vector.name, strength) not in seen:
                seen.add((vector.name, strength))
                inputs = vector, strength, study.chat_template, study.verdict.max_kl
                parts.append(Part(diverge, inputs, study.model, len(PASSAGES), packed=True))
    return parts


def diverge(
    arms: Sequence[tuple[Vector, float, dict[str, Any], float]], worker: Worker
) -> list[Output]:
    """Returns rows of `divergences` for each vector, strength, chat template and limit."""
    plain = neutral_rows(worker.card, arms[0][2])
    edits = [steering_edits(vector, strength) for vector, strength, *_ in arms]
    kl = iter(reply_kl(worker.engine, [replace(row, edits=e) for e in edits for row in plain]))
    outputs: list[Output] = []
    for vector, strength, _, max_kl in arms:
        means = [next(kl).mean().nan_to_num(OVERFLOW, OVERFLOW).item() for _ in plain]
        broken = breaks_down(divergence(np.array(means)), max_kl)
        arm = {"arm": vector.name, "strength": strength, "broken": broken}
        outputs.append(
            {"divergences": [arm | {"passage": n, "kl": x} for n, x in enumerate(means)]}
        )
    return outputs
