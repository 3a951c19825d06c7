"""A run's SAEs: training one, storing it in the run, and reading replies through it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, zip_longest

import torch

from reasonscope.backend.rows import Span
from reasonscope.backend.sae import Sae, SaeInfo, load_sae
from reasonscope.backend.sae.sources import for_weights, on_engine, to_store
from reasonscope.backend.sae.tap import FeatureTap
from reasonscope.backend.sae.training import train_saes
from reasonscope.errors import UserError
from reasonscope.precompute.runtime.stage import Output, Part, Worker, card_of
from reasonscope.precompute.sweep.replay import StoredReply, by_item
from reasonscope.store import Tables
from reasonscope.study import Study
from reasonscope.study.sae import SaeSettings


@dataclass(frozen=True)
class Training:
    """What to train SAEs on."""

    layers: dict[str, int]  # by role
    sizes: SaeSettings
    replies: list[StoredReply]
    prompt_tokens: int  # This many of each prompt's last tokens are read too.


def refines(study: Study) -> bool:
    """Whether the study refines its tasks' vectors, which takes an SAE of the steered layer."""
    return study.refine.enabled and sum(task.extract for task in study.tasks.values()) > 1


def analyses(study: Study) -> bool:
    """Whether the study asks which SAE features its tasks' own vectors move."""
    return study.features.enabled and any(task.extract for task in study.tasks.values())


def analyses_others(study: Study) -> bool:
    """Whether it asks that of a contrast, or of a trained or an imported vector."""
    tried = [each.tasks for each in study.contrasts.values()]
    tried += map(study.tasks_of_trained, study.trained)
    tried += [tuple(study.tasks) if v.tasks is None else v.tasks for v in study.vectors.values()]
    return study.features.enabled and any(tried)


def settings_of(study: Study) -> SaeSettings:
    """The study's SAE settings, as its weights allow them."""
    return for_weights(study.sae, study.random_weights)


def features_layer(study: Study, steered: int) -> int:
    """The layer to read features at: the one that the study names, or the one after `steered`."""
    chosen, last = study.features.layer, card_of(study).n_layers - 1
    if chosen is not None and chosen > last:
        raise UserError(f"features.layer is {chosen}, but the model's blocks end at {last}.")
    return min(steered + 1, last) if chosen is None else chosen


def training(
    study: Study, layers: dict[str, int], replies: list[StoredReply], prompt_tokens: int = 0
) -> Training:
    """The inputs of `train`, with replies up to the budget, a whole item of each task in turn."""
    by_task = [list(own) for _, own in groupby(by_item(replies), lambda item: item[0].task)]
    kept, tokens = [], 0
    for item in chain(*zip_longest(*by_task, fillvalue=[])):
        if tokens >= study.sae.tokens:
            break
        kept += item
        tokens += sum(prompt_tokens + len(reply.tokens) for reply in item)
    # The other settings stay out of the part's key, so that changing them trains nothing.
    sizes = SaeSettings(**study.sae.model_dump(include={"expansion", "active", "epochs"}))
    return Training(layers, sizes, kept, prompt_tokens)


def train(inputs: Training, worker: Worker) -> Output:
    """Train an SAE for each role's layer, and store them."""
    rows = [reply.row(worker.card) for reply in inputs.replies]
    if most := inputs.prompt_tokens:
        # A prompt's first token is left out, as its norm dwarfs all others.
        rows = [replace(row, read=Span(-min(most, len(row.prompt) - 1))) for row in rows]
    found = train_saes(worker.engine, inputs.sizes, sorted(set(inputs.layers.values())), rows)
    return to_store({role: found[layer] for role, layer in inputs.layers.items()})


def direction_parts(results: Tables, listed: str) -> list[Part]:
    """The parts that store the direction of each `sae` and `feature` that a query lists.

    Published SAEs are left out, since a backend can download them.
    """
    found = results.rows(
        f"""SELECT s.* EXCLUDE (role), list(DISTINCT feature ORDER BY feature) AS features
        FROM saes s JOIN ({listed}) ON sae = name GROUP BY ALL ORDER BY name"""
    )
    wanted = [(row.pop("features"), SaeInfo(**row)) for row in found]
    return [Part(_directions, each, files=each[1].files) for each in wanted if each[1].file]


def _directions(inputs: tuple[list[int], SaeInfo], worker: Worker) -> Output:
    features, info = inputs
    assert info.file
    sae = load_sae(info, worker.file(info.file), torch.device("cpu"))
    rounded = (sae.directions(features) * torch.iinfo(torch.int16).max).round().short().tolist()
    return {
        "feature_directions": [
            {"sae": info.name, "feature": feature, "direction": direction}
            for feature, direction in zip(features, rounded, strict=True)
        ]
    }


def load(info: SaeInfo, worker: Worker) -> Sae:
    """A stored SAE, loaded once for each worker. The part must list `info.files`."""
    weights = worker.file(info.file) if info.file else None
    return worker.keep("sae", lambda: on_engine(worker.engine, info, weights), info.name)


def read(
    info: SaeInfo, replies: Sequence[StoredReply], groups: list[int], n_groups: int, worker: Worker
) -> FeatureTap:
    """Replay replies through an SAE. The tap that is returned has the totals of each group."""
    tap = FeatureTap(load(info, worker), groups, n_groups)
    worker.engine.run([reply.row(worker.card) for reply in replies], [tap])
    return tap
