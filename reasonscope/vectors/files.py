"""Steering vectors in other tools' files. Layer L is block L's output, as in llama.cpp."""

import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from reasonscope.disk import writing
from reasonscope.errors import UserError, refuse_lfs_pointer

MAX_BYTES = 64 * 2**20
_LAYER = re.compile(
    r"(?i)(?:^|(?:^|[._])(?:direction|layers?|blocks|h|l)[._ ]?)(\d{1,6})(?:$|[._])"
)
_OURS = "reasonscope."  # the prefix of our metadata keys
_DAMAGED = (
    *(OSError, ValueError, LookupError, EOFError, NotImplementedError),
    *(safetensors.SafetensorError, zipfile.BadZipFile),
)
_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}


def read_vectors(
    path: Path,
    layers: Sequence[int] | None = None,
    n_layers: int | None = None,
    bare: Sequence[int] = (),
) -> dict[int, np.ndarray]:
    """A float32 [d_model] for each layer that the file steers, at the file's own scale.

    Tensors name their layers ("direction.13", "layers.13", "13"), or one matrix has a row for
    each layer from 0; `layers` keeps only some. One bare vector is repeated at each of `layers`,
    or else of `bare`.
    """
    with _reading(path) as suffix:
        tensors = _READERS[suffix](path)
    vectors = _by_layer(
        path, {name: tensor.squeeze() for name, tensor in tensors.items()}, layers or bare
    )
    if n_layers and max(vectors, default=0) == n_layers and n_layers not in (layers or ()):
        # Keeping only some layers would hide that all are off by one.
        raise UserError(
            f"{path.name} reaches layer {n_layers}, but the model's last is {n_layers - 1}. If it "
            "counts as `hidden_states` does, drop the embeddings and number the rest from 0."
        )
    if missing := set(layers or ()) - set(vectors):
        raise UserError(f"{path.name} has no layer {min(missing)}; choose from {sorted(vectors)}.")
    vectors = {n: vectors[n] for n in layers or vectors}
    if len(shapes := {v.shape for v in vectors.values()}) != 1 or len(min(shapes)) != 1:
        raise UserError(f"{path.name} has shapes {sorted(shapes)}; each layer needs one [d_model].")
    with np.errstate(over="ignore"):
        vectors = {n: np.array(vectors[n], np.float32) for n in sorted(vectors) if vectors[n].any()}
    if not vectors or not all(np.isfinite(vector).all() for vector in vectors.values()):
        raise UserError(f"{path.name} holds NaN, infinity or only zeros; extract the vector again.")
    return vectors


def read_metadata(path: Path) -> dict[str, str]:
    """What `write_vectors` stored beside the vectors."""
    with _reading(path) as suffix:
        if suffix == ".safetensors":
            with safetensors.safe_open(path, "numpy") as file:
                stored = file.metadata() or {}
        elif suffix == ".gguf":
            import gguf

            stored = {name: f.contents() for name, f in gguf.GGUFReader(path).fields.items()}
        else:
            stored = {}
    return {k.removeprefix(_OURS): str(v) for k, v in stored.items() if k.startswith(_OURS)}


def read_seen(path: Path) -> dict[str, frozenset[str]]:
    """By split, the hashes of the questions that a vector's file records."""
    return parse_seen(read_metadata(path).get("seen", ""))


def parse_seen(text: str) -> dict[str, frozenset[str]]:
    """By split, the hashes in a text that `seen_text` wrote."""
    splits = (line.partition(" ") for line in text.splitlines())
    return {split: frozenset(hashes.split()) for split, _, hashes in splits}


def seen_text(seen: Mapping[str, Iterable[str]]) -> str | None:
    """Those hashes as a vector holds them, with a line for each split."""
    return "\n".join(" ".join([split, *sorted(each)]) for split, each in seen.items()) or None


@contextmanager
def _reading(path: Path) -> Iterator[str]:
    """Check the file, give its suffix, and name it if reading fails."""
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise UserError(
            f"Cannot read {path.name}: save the vector as {', '.join(_READERS)}. "
            "Pickles (.pkl) can run code, so they are never opened."
        )
    if not path.is_file():
        raise UserError(f"There is no vector file {path}; paths are relative to the study file.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path.name} is over {MAX_BYTES >> 20} MB; give a vector, not a model.")
    try:
        refuse_lfs_pointer(path)
        yield suffix
    except _DAMAGED as error:
        cause = str(error).partition("\n")[0][:120]
        raise UserError(
            f"{path.name} is not a valid {suffix} file ({cause}); save it again."
        ) from None


def _by_layer(
    path: Path, tensors: dict[str, np.ndarray], layers: Sequence[int] | None
) -> dict[int, np.ndarray]:
    named = {int(found[1]): t for name, t in tensors.items() if (found := _LAYER.search(name))}
    if named and len(named) == len(tensors):
        return named
    if len(tensors) != 1:
        names = ", ".join(repr(name[:40]) for name in sorted(tensors)[:4]) or "no tensors"
        raise UserError(
            f"{path.name} holds {names}; keep one tensor, or name each for its layer: direction.13."
        )
    (tensor,) = tensors.values()
    if tensor.ndim == 2:
        return dict(enumerate(tensor))
    if not layers:
        raise UserError(f"{path.name} does not say which layer it steers; set layers = [N].")
    return dict.fromkeys(layers, tensor)


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    tensors = {}
    for name, entry in safetensors.deserialize(path.read_bytes()):
        if entry["dtype"] == "BF16":  # NumPy lacks it, but it is the upper half of a float32
            values = (np.frombuffer(entry["data"], "<u2").astype("<u4") << 16).view("<f4")
        elif entry["dtype"] in _FLOATS:
            values = np.frombuffer(entry["data"], _FLOATS[entry["dtype"]])
        else:
            raise UserError(f"{path.name} holds {entry['dtype']} values; save them as float32.")
        tensors[name] = values.reshape(entry["shape"])
    return tensors


def _read_npy(path: Path) -> dict[str, np.ndarray]:
    # Mapping refuses pickled objects, and a header that promises more than the file holds.
    values = np.lib.format.open_memmap(path, mode="r")
    if values.dtype.kind not in "fiu":
        raise UserError(f"{path.name} holds {values.dtype} values; save them as float32.")
    return {"vector": values}


def _read_gguf(path: Path) -> dict[str, np.ndarray]:
    import gguf

    tensors = gguf.GGUFReader(path).tensors
    for tensor in tensors:
        if not tensor.name.startswith("direction.") or tensor.data.dtype.kind != "f":
            raise UserError(
                f"{path.name} is not a control vector: it holds {tensor.name[:40]!r} "
                f"({tensor.tensor_type.name}) where float tensors such as direction.13 belong."
            )
    return {tensor.name: tensor.data for tensor in tensors}


def _read_torch(path: Path) -> dict[str, np.ndarray]:
    try:
        torch = import_module("torch")  # only this format needs it, and reading results must not
    except ModuleNotFoundError:
        raise UserError(f"{path.name} needs PyTorch to read; save it as .safetensors.") from None
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to over {MAX_BYTES >> 20} MB")
    advice = "save a tensor, or a dict of tensors by layer, with torch.save"
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path.name} is damaged or holds Python objects, which could run code; {advice}."
        ) from None
    except Exception as error:  # a damaged file makes the reader fail in many ways
        raise ValueError(error) from None
    tensors = saved if isinstance(saved, dict) else {"vector": saved}
    for tensor in tensors.values():
        if not (torch.is_tensor(tensor) and tensor.is_floating_point()):
            held = tensor.dtype if torch.is_tensor(tensor) else type(tensor).__name__
            raise UserError(f"{path.name} holds {held} where float values belong; {advice}.")
        # PyTorch does not check a sparse tensor's indices, and would write wherever they point.
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            raise UserError(f"{path.name} holds a sparse, nested or empty tensor; save it dense.")
    # A small file may describe a huge tensor, as a view that repeats its values.
    if sum(tensor.numel() for tensor in tensors.values()) > MAX_BYTES // 2:
        raise UserError(f"{path.name} is over {MAX_BYTES >> 20} MB; give a vector, not a model.")
    return {str(name): t.detach().float().numpy() for name, t in tensors.items()}


_READERS = {
    ".safetensors": _read_safetensors,
    ".npy": _read_npy,
    ".pt": _read_torch,
    ".pth": _read_torch,
    ".gguf": _read_gguf,
}
SUFFIXES = tuple(_READERS)


def write_vectors(
    path: Path,
    vectors: Mapping[int, np.ndarray],
    model_type: str | None,
    metadata: Mapping[str, str] | None = None,
    force: bool = False,
) -> None:
    """Write float32 tensors called direction.L. Only `force` replaces a file that is no export."""
    suffix = path.suffix.lower()
    if suffix not in (".safetensors", ".gguf"):
        raise UserError(f"Cannot write {path.name}: end the name with .safetensors or .gguf.")
    if suffix == ".gguf" and 0 in vectors:
        raise UserError("llama.cpp cannot steer layer 0; write a .safetensors file instead.")
    tensors = {f"direction.{n}": np.ascontiguousarray(vectors[n], "f4") for n in sorted(vectors)}
    about = {_OURS + key: value for key, value in (metadata or {}).items()}
    with writing.output(path, _is_export, force) as draft:
        if suffix == ".gguf":
            _write_gguf(draft, tensors, model_type or "", about)
        else:
            hint = {"model_type": model_type} if model_type else {}
            draft.write_bytes(safetensors.numpy.save(tensors, about | hint))


def _is_export(path: Path) -> bool:
    try:
        return bool(read_metadata(path))
    except UserError:
        return False


def _write_gguf(
    path: Path, tensors: dict[str, np.ndarray], model_type: str, metadata: Mapping[str, str]
) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_string("controlvector.model_hint", model_type)
    writer.add_uint32("controlvector.layer_count", len(tensors))
    for key, value in metadata.items():
        writer.add_string(key, value)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
