"""Steering vectors: what one is, and what it does at a strength. This needs no torch."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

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
Mode = Literal["add", "ablate", "clamp"]


def _read_norms(text: str) -> float | dict[int, float]:
    if text.startswith("{"):
        return {int(layer): float(str(norm)) for layer, norm in json.loads(text).items()}
    return float(text)


_SAVED: dict[str, Callable[[str], Any]] = {
    "name": str,
    "method": str,
    "site": str,
    "head": int,
    "seen": str,
    "residual_norm": _read_norms,
}


@dataclass(frozen=True, eq=False, repr=False)
class Vector:
    """A direction for each of some layers, given as tensors or arrays: `Vector({12: tensor})`.

    Strength multiplies the weights. With a `residual_norm`, it is instead a share of that norm,
    which may be given by layer. The mode "clamp" sets the projection on the direction to the
    length that "add" would add.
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
    residual_norm: float | Mapping[int, float] | None = None
    mode: Mode = "add"
    steer_from: str = "generated"
    seen: str | None = None  # hashes of the questions that it was made from, which no test asks
    bias: float | None = None  # of the classifier whose weights these are, if its method fits one
    details: str | None = None  # what its method chose, in words, such as a feature or heads
    checks: Mapping[str, Any] | None = None  # its row of `contrast_checks` or `trained_vectors`

    def __post_init__(self) -> None:
        if not (isinstance(self.weights, Mapping) and self.weights):
            raise UserError("A vector says which layer it steers: write Vector({12: values}).")
        for key, allowed in (
            ("site", ("resid", "z")),
            ("mode", get_args(Mode)),
            ("steer_from", STEER_FROM),
        ):
            if getattr(self, key) not in allowed:
                raise UserError(f"A vector's {key} is one of: {', '.join(allowed)}.")
        weights = dict(_checked(layer, values) for layer, values in self.weights.items())
        object.__setattr__(self, "weights", weights)
        if isinstance(self.residual_norm, Mapping):
            if missing := weights.keys() - self.residual_norm.keys():
                raise UserError(f"A vector's residual_norm lacks layer {min(missing)}.")
            norms = {layer: float(self.residual_norm[layer]) for layer in weights}
            only = min(norms.values()) if len(norms) == 1 else norms
            object.__setattr__(self, "residual_norm", only)

    def __repr__(self) -> str:
        return f"<Vector {self.name!r} at {self.place}>"

    @property
    def place(self) -> str:
        """Where it acts, in words."""
        layers = f"layer{'s' * (len(self.weights) > 1)} {', '.join(map(str, self.weights))}"
        heads = "the heads" if self.head is None else f"head {self.head}"
        return layers if self.site == "resid" else f"{heads} of {layers}"

    def at(self, strength: float) -> dict[int, Floats]:
        """By layer, what is added, what the projection is clamped to, or what is projected out."""
        if strength == 0:
            return {}
        return {
            layer: (self._coefficient(layer, strength) * weights).astype(np.float32)
            for layer, weights in self.weights.items()
            if weights.any()
        }

    def norm_at(self, layer: int) -> float | None:
        """The length that a strength of 1 adds at a layer, or None if it is the weights' own."""
        norms = self.residual_norm
        return norms[layer] if isinstance(norms, Mapping) else norms

    def scaled_by(self, norms: Mapping[int, float]) -> Self:
        """This vector with its strength as a share of these residual norms, given by layer.

        Layers that add divide the strength among them, so that several push as hard as one.
        """
        count = len(self.weights) if self.mode == "add" else 1
        return replace(self, residual_norm={n: norms[n] / count for n in self.weights})

    def only(self, layers: Iterable[int]) -> Self:
        """This vector at some of its layers, among which its whole strength is then divided."""
        kept = replace(self, weights={n: self.weights[n] for n in layers})
        if not isinstance(norms := self.residual_norm, Mapping):
            return kept
        count = len(self.weights) if self.mode == "add" else 1
        return kept.scaled_by({n: norm * count for n, norm in norms.items()})

    def candidate(self) -> Self:
        """This vector at one layer, as one of those among which dev chooses its layer."""
        name = f"{self.name}/layer-{min(self.weights)}"
        return replace(self, name=name, role="candidate", kind="layer_candidate", parent=self.name)

    def _coefficient(self, layer: int, strength: float) -> float:
        if self.mode == "ablate":
            return 1.0
        if (norm := self.norm_at(layer)) is None:
            return strength
        return strength * norm / float(np.linalg.norm(self.weights[layer]))

    def save(self, path: str | Path, force: bool = False) -> None:
        """Write a .safetensors file that `load` and a study's `[vectors.NAME]` read back whole.

        Only `force` replaces a file that Reasonscope did not write.
        """
        if Path(path).suffix.lower() != ".safetensors":
            raise UserError(f"Cannot save {Path(path).name}: end the name with .safetensors.")
        about = {key: getattr(self, key) for key in (*_SAVED, "mode", "steer_from")}
        if isinstance(self.residual_norm, Mapping):
            about["residual_norm"] = json.dumps(self.residual_norm)
        known = {key: str(value) for key, value in about.items() if value is not None}
        files.write_vectors(Path(path).expanduser(), self.weights, None, known, force)

    @classmethod
    def load(
        cls,
        path: str | Path,
        layers: int | Iterable[int] | Literal["all"] | None = None,
        n_layers: int | None = None,
    ) -> Self:
        """Read a .safetensors, .npy, .pt or .gguf file, at its own scale.

        `layers` keeps only those layers, or says where a bare vector acts. With the model's
        `n_layers`, "all" puts a bare vector at every layer, and a file that counts the embeddings
        as layer 0 is refused.
        """
        path = Path(path).expanduser()
        if isinstance(layers, str) and layers == "all":
            weights = files.read_vectors(path, None, n_layers, bare=range(n_layers or 0))
        else:
            listed = None if layers is None else layer_numbers(layers)
            weights = files.read_vectors(path, listed or None, n_layers)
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
        if isinstance(about.get("residual_norm"), Mapping):  # Its layers share its strength.
            return cls(files.read_vectors(path), **about).only(weights)
        return cls(weights, **about)


def layer_numbers(layers: Any) -> list[int]:
    """One layer or several, from Python, NumPy or PyTorch, as a list of plain numbers."""
    layers = layers.tolist() if hasattr(layers, "tolist") else layers
    several = isinstance(layers, Iterable) and not isinstance(layers, str)
    return [_layer(layer) for layer in (layers if several else [layers])]


def _layer(layer: Any) -> int:
    if not isinstance(layer, int | np.integer) or layer < 0:
        raise UserError(f"A vector's layers are whole numbers from 0, not {layer!r}.")
    return int(layer)


def _checked(layer: Any, values: Any) -> tuple[int, Floats]:
    layer = _layer(layer)
    if hasattr(values, "detach"):  # NumPy reads no tensor that is on a GPU or in bfloat16.
        values = values.detach().float().cpu().numpy()
    array = np.atleast_1d(np.array(values, np.float32).squeeze())
    if array.ndim != 1:
        raise UserError(f"A vector has shape {list(array.shape)} at layer {layer}: give [d_model].")
    return layer, array


_UNSTORED = ("weights", "bias", "details", "checks")
_COLUMNS = [field.name for field in fields(Vector) if field.name not in _UNSTORED]


def vector_rows(vectors: Iterable[Vector]) -> list[dict[str, Any]]:
    """Rows for the `vectors` table."""
    return [
        {column: getattr(vector, column) for column in _COLUMNS}
        | {"control_of": vector.parent if vector.role in ("control", "candidate") else None}
        | {"layer": layer, "weights": weights, "residual_norm": vector.norm_at(layer)}
        for vector in vectors
        for layer, weights in vector.weights.items()
    ]


def from_rows(rows: Iterable[Mapping[str, Any]]) -> dict[str, Vector]:
    """The vectors in rows of that table, by name."""
    layers: dict[str, list[Mapping[str, Any]]] = {}
    for row in rows:
        layers.setdefault(row["name"], []).append(row)
    vectors = {}
    for name, own in layers.items():
        about = {column: own[0][column] for column in _COLUMNS}
        if about["residual_norm"] is not None:
            about["residual_norm"] = {row["layer"]: row["residual_norm"] for row in own}
        vectors[name] = Vector({row["layer"]: row["weights"] for row in own}, **about)
    return vectors
