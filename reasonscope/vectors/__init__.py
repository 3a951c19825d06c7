"""Steering vectors: what one is, and what it does at a strength. This needs no torch."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from reasonscope.errors import UserError
from reasonscope.vectors import files

UNSTEERED = "unsteered"

Floats = NDArray[np.float32]
# What a study does with a vector. The comment on the `vectors.role` column explains each.
Role = Literal["judged", "control", "variant", "candidate", "exploratory"]
OFFERED: tuple[Role, ...] = ("judged", "exploratory")  # those that people steer with by name
STEER_FROM = ("generated", "last_prompt_token", "prompt")
_SAVED = {"name": str, "method": str, "site": str, "head": int, "residual_norm": float}


@dataclass(frozen=True, eq=False, repr=False)
class Vector:
    """A direction for each of some layers, given as tensors or arrays: `Vector({12: tensor})`.

    Strength multiplies the weights. With a `residual_norm`, it is instead a share of that norm.
    """

    weights: Mapping[int, Floats]  # by layer, [width]
    name: str = "vector"
    _: KW_ONLY
    role: Role = "judged"
    kind: str = "imported"  # the step of the study that it comes from
    method: str | None = None
    task: str | None = None  # the task that it was made from
    parent: str | None = None  # the vector that it refines, or is a control or variant of
    site: Literal["resid", "z"] = "resid"  # a block's output, or its attention heads' outputs
    head: int | None = None  # at "z", the one head that it acts on
    residual_norm: float | None = None
    mode: Literal["add", "ablate"] = "add"
    steer_from: str = "generated"
    bias: float | None = None  # of the classifier whose weights these are, if its method fits one

    def __post_init__(self) -> None:
        if not (isinstance(self.weights, Mapping) and self.weights):
            raise UserError("A vector says which layer it steers: write Vector({12: values}).")
        for key, allowed in (
            ("site", ("resid", "z")),
            ("mode", ("add", "ablate")),
            ("steer_from", STEER_FROM),
        ):
            if getattr(self, key) not in allowed:
                raise UserError(f"A vector's {key} is one of: {', '.join(allowed)}.")
        weights = dict(_checked(layer, values) for layer, values in self.weights.items())
        object.__setattr__(self, "weights", weights)

    def __repr__(self) -> str:
        return f"<Vector {self.name!r} at {self.place}>"

    @property
    def place(self) -> str:
        """Where it acts, in words."""
        layers = f"layer{'s' * (len(self.weights) > 1)} {', '.join(map(str, self.weights))}"
        heads = "the heads" if self.head is None else f"head {self.head}"
        return layers if self.site == "resid" else f"{heads} of {layers}"

    def at(self, strength: float) -> dict[int, Floats]:
        """By layer, what is added; or in ablate mode the direction to project out, whole."""
        if strength == 0:
            return {}
        return {
            layer: (self._coefficient(weights, strength) * weights).astype(np.float32)
            for layer, weights in self.weights.items()
            if weights.any()
        }

    def _coefficient(self, weights: Floats, strength: float) -> float:
        if self.mode == "ablate":
            return 1.0
        if self.residual_norm is None:
            return strength
        return strength * self.residual_norm / float(np.linalg.norm(weights))

    def save(self, path: str | Path, force: bool = False) -> None:
        """Write a .safetensors file that `load` and a study's `[vectors.NAME]` read back whole.

        Only `force` replaces a file that Reasonscope did not write.
        """
        if Path(path).suffix.lower() != ".safetensors":
            raise UserError(f"Cannot save {Path(path).name}: end the name with .safetensors.")
        about = {key: getattr(self, key) for key in (*_SAVED, "mode", "steer_from")}
        known = {key: str(value) for key, value in about.items() if value is not None}
        files.write_vectors(Path(path), self.weights, None, known, force)

    @classmethod
    def load(
        cls, path: str | Path, layers: Iterable[int] | None = None, n_layers: int | None = None
    ) -> Self:
        """Read a .safetensors, .npy or .gguf file, at its own scale.

        `layers` keeps only those layers, or says where a bare vector acts. With the model's
        `n_layers`, a file that counts the embeddings as layer 0 is refused.
        """
        path = Path(path)
        weights = files.read_vectors(path, list(layers or ()) or None, n_layers)
        recorded = files.read_metadata(path)
        try:
            about: dict[str, Any] = {
                k: read(recorded[k]) for k, read in _SAVED.items() if k in recorded
            }
        except ValueError as error:
            raise UserError(f"{path.name} has damaged metadata ({error}); save it again.") from None
        mode = recorded.get("mode", "add")
        # llama.cpp steers the prompt too, and so do those who ablate a direction.
        everywhere = mode == "ablate" or path.suffix.lower() == ".gguf"
        start = recorded.get("steer_from", "prompt" if everywhere else "generated")
        about = {"name": path.stem, "mode": mode, "steer_from": start} | about
        return cls(weights, **about)


def _checked(layer: Any, values: Any) -> tuple[int, Floats]:
    if not isinstance(layer, int | np.integer) or layer < 0:
        raise UserError(f"A vector's layers are whole numbers from 0, not {layer!r}.")
    if hasattr(values, "detach"):  # NumPy reads no tensor that is on a GPU or in bfloat16.
        values = values.detach().float().cpu().numpy()
    array = np.atleast_1d(np.array(values, np.float32).squeeze())
    if array.ndim != 1:
        raise UserError(f"A vector has shape {list(array.shape)} at layer {layer}: give [d_model].")
    return int(layer), array


_COLUMNS = [field.name for field in fields(Vector) if field.name not in ("weights", "bias")]


def vector_rows(vectors: Iterable[Vector]) -> list[dict[str, Any]]:
    """Rows for the `vectors` table."""
    return [
        {column: getattr(vector, column) for column in _COLUMNS}
        | {"control_of": vector.parent if vector.role in ("control", "candidate") else None}
        | {"layer": layer, "weights": weights}
        for vector in vectors
        for layer, weights in vector.weights.items()
    ]


def from_rows(rows: Iterable[Mapping[str, Any]]) -> dict[str, Vector]:
    """The vectors in rows of that table, by name."""
    layers: dict[str, list[Mapping[str, Any]]] = {}
    for row in rows:
        layers.setdefault(row["name"], []).append(row)
    return {
        name: Vector(
            {row["layer"]: row["weights"] for row in own},
            **{column: own[0][column] for column in _COLUMNS},
        )
        for name, own in layers.items()
    }
