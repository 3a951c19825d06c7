"""What the served run offers. It follows the results file as a running study publishes it."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reasonscope import store
from reasonscope.backend.engine import Engine
from reasonscope.backend.sae import Sae, SaeInfo, catalogue, load_sae
from reasonscope.backend.server import open_run
from reasonscope.disk import weights
from reasonscope.errors import UserError
from reasonscope.study.verdict import OWN_STRENGTHS
from reasonscope.vectors import OFFERED, Vector

_LISTED_FEATURE = """SELECT layer, direction FROM feature_directions JOIN saes ON sae = name
WHERE ? IN (name, neuronpedia) AND feature = ?"""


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
        self._steered_sae: Sae | None = None  # the last one whose feature was asked for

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

    def feature(self, name: str, feature: int) -> Vector:
        """The unit decoder row of a feature of one of the run's SAEs, or of a catalogued one.

        `name` is only looked up among those, so a client can name no file or repository.
        """
        with self._results() as results:
            found = results.rows(_LISTED_FEATURE, [name, feature]) if results else []
        if found:
            direction = np.array(found[0]["direction"], np.float32)
            direction /= np.linalg.norm(direction) or 1
            return Vector({found[0]["layer"]: direction}, f"feature-{feature}")
        with self._sae_lock:
            sae = self._steered_sae
            if sae is None or name not in (sae.info.name, sae.info.neuronpedia):
                # On the CPU it takes no memory from the KV cache.
                sae = self._steered_sae = load_sae(*self._find_sae(name), torch.device("cpu"))
        if feature >= sae.info.width:
            raise UserError(f"This SAE's features run from 0 to {sae.info.width - 1:,}.")
        return Vector({sae.info.layer: sae.directions([feature])[0].numpy()}, f"feature-{feature}")

    def _results(self) -> AbstractContextManager[Any]:
        """Opens the run's results, or gives None if it has none that fit the model."""
        if self.run and store.stamp(self.run) and not self.published().problem:
            return store.Results(self.run)
        return nullcontext()

    def _find_sae(self, name: str) -> tuple[SaeInfo, Path | None]:
        from reasonscope.backend.sae.sources import stored

        with self._results() as results:
            sql = "SELECT * EXCLUDE (role) FROM saes WHERE ? IN (name, neuronpedia)"
            for row in results.rows(sql, [name]) if results else ():
                if found := stored(results, SaeInfo(**row)):
                    return found
        if info := catalogue.describe(name, self.engine.card):
            return info, None
        raise UserError(
            f"The weights of the SAE {name} are not at hand. It is not published for "
            f"{self.engine.card.name}, and not in the run's files folder. Choose a feature that "
            "the run lists, or serve the run with that folder."
        )
