"""What the served run offers. It follows the results file as a running study publishes it."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reasonscope import store
from reasonscope.backend.engine import Engine
from reasonscope.backend.sae import Sae
from reasonscope.backend.server import open_run
from reasonscope.disk import weights
from reasonscope.errors import UserError
from reasonscope.study.verdict import OWN_STRENGTHS
from reasonscope.vectors import OFFERED, Vector


@dataclass(frozen=True)
class Published:
    """What a run has published so far that the server needs."""

    vectors: dict[str, Vector] = field(default_factory=dict)
    strengths: dict[str, Sequence[float]] = field(default_factory=dict)  # of the listed vectors
    template_args: dict[str, Any] = field(default_factory=dict)
    part: str = "both"  # the part of a thinking model's reply that the study steered
    problem: str | None = None  # why the run's vectors are not on offer


def _strengths(study: Mapping[str, Any], vector: Vector) -> Sequence[float]:
    """The nonzero strengths at which the study steers with a vector."""
    if vector.mode == "ablate":
        return [1.0]
    contrasts = study.get("contrasts", {})
    settings = {
        # A contrast with several methods names each vector CONTRAST.METHOD.
        "contrast": contrasts.get(vector.name)
        or contrasts.get(vector.name.removesuffix(f".{vector.method}")),
        "trained": study.get("trained", {}).get(vector.name),
        "imported": study.get("vectors", {}).get(vector.name),
        "generalisation": study.get("bias"),
    }.get(vector.kind) or {}
    usual = OWN_STRENGTHS if vector.residual_norm is None else study["strengths"]
    return [strength for strength in settings.get("strengths") or usual if strength]


class Library:
    """The vectors and SAE of a run, if there is one and it fits the engine's model."""

    def __init__(self, engine: Engine, run: Path | None) -> None:
        self.engine, self.run = engine, run
        self._lock, self._sae_lock = threading.Lock(), threading.Lock()
        self._weights = weights.identify_all(engine.card.checkpoints) if run else None
        self._stamp: object = None
        self._published = Published()
        self._sae: Sae | None = None

    def published(self) -> Published:
        """What the run offers now. Its results are read again whenever their file has changed."""
        with self._lock:
            if self.run and (stamp := store.stamp(self.run)) != self._stamp:
                self._published, self._stamp = self._read(self.run), stamp
            return self._published

    def _read(self, run: Path) -> Published:
        card = self.engine.card
        try:
            with open_run(run, card.name) as results:
                if card.revision and results.run["revision"] != card.revision:
                    raise UserError("The run is of another revision: restart the backend.")
                if self._weights and weights.recorded(results) not in (None, self._weights):
                    raise UserError(
                        "The run is of other weights than the backend loaded: rerun the study, "
                        "or restart the backend."
                    )
                study = results.study
                how = study["chat_template"], study["thinking"]["steer"]
                vectors = results.vectors()
                offered = [vector for vector in vectors.values() if vector.role in OFFERED]
                return Published(vectors, {v.name: _strengths(study, v) for v in offered}, *how)
        except UserError as error:
            return Published(problem=str(error))

    def sae(self) -> Sae | None:
        """The SAE of the run's feature analysis, loaded when it is first asked for."""
        from reasonscope.backend.sae.sources import of_run  # most servers never need it

        if not (self.run and self.published().vectors):
            return None
        with self._sae_lock, store.Results(self.run) as results:
            wanted = results.value("SELECT name FROM saes WHERE role = 'features'")
            if wanted != (self._sae and self._sae.info.name):
                self._sae = of_run(results, self.engine)
            return self._sae
