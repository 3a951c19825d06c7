"""A run's SAEs: training one, storing it in the run, and reading replies through it."""

from collections.abc import Sequence
from dataclasses import asdict

from reasonscope.backend.sae import Sae, SaeInfo
from reasonscope.backend.sae.sources import Found, on_engine
from reasonscope.backend.sae.tap import FeatureTap
from reasonscope.backend.sae.training import train_saes
from reasonscope.precompute.runtime.stage import Output, Worker
from reasonscope.precompute.sweep.replay import StoredReply
from reasonscope.study import Study
from reasonscope.study.sae import SaeSettings


def refines(study: Study) -> bool:
    """Whether the study refines its tasks' vectors, which takes an SAE of the steered layer."""
    return study.refine.enabled and sum(task.extract for task in study.tasks.values()) > 1


def analyses(study: Study) -> bool:
    """Whether the study asks which SAE features its vectors move."""
    return study.features.enabled and any(task.extract for task in study.tasks.values())


def train(inputs: tuple[dict[str, int], SaeSettings, list[StoredReply]], worker: Worker) -> Output:
    """Train an SAE for each role's layer on these replies, and store them."""
    layers, settings, replies = inputs
    rows = [reply.row(worker.card) for reply in replies]
    found = train_saes(worker.engine, settings, sorted(set(layers.values())), rows)
    return stored({role: found[layer] for role, layer in layers.items()})


def stored(found: dict[str, Found]) -> Output:
    """The rows of `saes` for each role's SAE, and the weights of those that are not published."""
    files = {info.file: path.read_bytes() for info, path in found.values() if info.file and path}
    return {"saes": [asdict(info) | {"role": role} for role, (info, _) in found.items()], **files}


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
