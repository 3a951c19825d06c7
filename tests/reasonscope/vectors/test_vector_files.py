import os

import gguf
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from reasonscope.errors import UserError
from reasonscope.vectors import Vector
from reasonscope.vectors import files as vector_files
from reasonscope.vectors.files import read_metadata, read_vectors, write_vectors

V = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)


def as_lists(vectors):
    return {layer: vector.tolist() for layer, vector in vectors.items()}


@pytest.mark.parametrize("suffix", [".safetensors", ".gguf"])
def test_written_vectors_read_back_exactly(tmp_path, suffix):
    vectors = {13: V[0], 2: V[1].astype(np.float64)}
    write_vectors(tmp_path / f"v{suffix}", vectors, "llama", {"name": "tone"})
    assert as_lists(read_vectors(tmp_path / f"v{suffix}")) == as_lists(vectors)
    assert read_metadata(tmp_path / f"v{suffix}") == {"name": "tone"}
    assert [path.name for path in tmp_path.iterdir()] == [f"v{suffix}"]


def test_gguf_is_laid_out_as_repeng_and_llama_cpp_expect(tmp_path):
    write_vectors(tmp_path / "v.gguf", {3: V[0], 5: V[1].astype(np.float16)}, "gemma2")
    reader = gguf.GGUFReader(tmp_path / "v.gguf")
    assert reader.fields["general.architecture"].contents() == "controlvector"
    assert reader.fields["controlvector.model_hint"].contents() == "gemma2"
    assert reader.fields["controlvector.layer_count"].contents() == 2
    found = [(t.name, t.tensor_type.name, t.data.shape) for t in reader.tensors]
    assert found == [("direction.3", "F32", (8,)), ("direction.5", "F32", (8,))]


def test_a_refused_write_leaves_the_old_file(tmp_path):
    (tmp_path / "v.gguf").write_text("old")
    with pytest.raises(UserError, match="layer 0"):
        write_vectors(tmp_path / "v.gguf", {0: V[0]}, "llama")
    with pytest.raises(UserError, match="Cannot write"):
        write_vectors(tmp_path / "absent" / "v.gguf", {1: V[0]}, "llama")
    assert (tmp_path / "v.gguf").read_text() == "old"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_every_float_type_reads_as_torch_converts_it(tmp_path, dtype):
    tensor = torch.tensor(V[:1]).to(dtype)
    safetensors.torch.save_file({"vector": tensor}, tmp_path / "v.safetensors")
    assert as_lists(read_vectors(tmp_path / "v.safetensors", [7])) == {
        7: tensor[0].float().tolist()
    }


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        *[
            (name, 13)
            for name in ("13", "layer_13", "model.layers.13", "blocks.13.hook_resid_post")
        ],
        *[(name, None) for name in ("v1", "vector_0", "llama3.1")],
    ],
)
def test_only_a_layers_number_in_a_name_places_the_vector(tmp_path, name, layer):
    safetensors.numpy.save_file({name: V[0]}, tmp_path / "v.safetensors")
    if layer is None:
        with pytest.raises(UserError, match="which layer"):
            read_vectors(tmp_path / "v.safetensors")
    else:
        assert list(read_vectors(tmp_path / "v.safetensors")) == [layer]


def test_layers_repeat_a_bare_vector_and_select_from_several(tmp_path):
    np.save(tmp_path / "one.npy", V[0])
    np.save(tmp_path / "many.npy", V)
    assert as_lists(read_vectors(tmp_path / "one.npy", [1, 2])) == as_lists({1: V[0], 2: V[0]})
    assert as_lists(read_vectors(tmp_path / "many.npy", [1, 2])) == as_lists({1: V[1], 2: V[2]})
    with pytest.raises(UserError, match="no layer 9"):
        read_vectors(tmp_path / "many.npy", [9])


def test_a_matrix_with_a_row_for_the_embeddings_is_refused(tmp_path):
    np.save(tmp_path / "v.npy", V)
    assert as_lists(read_vectors(tmp_path / "v.npy", [1], n_layers=4)) == {1: V[1].tolist()}
    with pytest.raises(UserError, match="drop the embeddings"):
        read_vectors(tmp_path / "v.npy", [1], n_layers=3)


def test_a_matrix_has_a_row_for_each_layer_and_zero_rows_steer_nothing(tmp_path):
    np.save(tmp_path / "v.npy", V * np.array([[0], [1], [0], [1]]))
    assert as_lists(read_vectors(tmp_path / "v.npy")) == {1: V[1].tolist(), 3: V[3].tolist()}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.npy", V[0], "which layer"),
        ("v.npy", np.array([{"a": 1}]), "not a valid .npy"),
        ("v.npy", np.array(["a", "b"]), "float32"),
        ("v.npy", V * np.nan, "NaN"),
        ("v.npy", V.astype(float) * 1e300, "infinity"),
        ("v.npy", V * 0, "zeros"),
        ("v.safetensors", {"a": V[0], "b": V[1]}, "keep one tensor"),
        ("v.safetensors", {"layer.1": V[0], "layer.2": V[1, :4]}, "shapes"),
        ("v.safetensors", {"layer.1": V}, "shapes"),
        ("v.safetensors", {"layer.1": np.arange(8)}, "I64"),
        ("v.pkl", b"", "never opened"),
        ("v.pt", b"", "not a valid"),
        ("v.pt", b"junk" * 9, "v.pt is"),
        ("v.gguf", None, "no vector file"),
        *[
            (f"v.{kind}", b, "not a valid")
            for kind in ("npy", "gguf", "safetensors")
            for b in (b"", b"junk" * 9)
        ],
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, name, content, message):
    path = tmp_path / name
    if isinstance(content, dict):
        safetensors.numpy.save_file(content, path)
    elif isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        np.save(path, content)
    with pytest.raises(UserError, match=message) as error:
        read_vectors(path)
    assert "\n" not in str(error.value)


def test_a_pt_file_holds_a_tensor_or_a_dict_of_layers(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    torch.save(torch.nn.Parameter(torch.tensor(V[:1])), tmp_path / "bare.pt")
    torch.save({1: torch.tensor(V[1]), "layers.3": torch.tensor(V[3])}, tmp_path / "dict.pt")
    for layers in (1, np.int64(1), np.array([1]), range(1, 2)):
        assert as_lists(Vector.load("~/bare.pt", layers).weights) == {1: V[0].tolist()}
    Vector.load("~/dict.pt", np.array([1, 3])).save("~/again.safetensors")
    assert as_lists(read_vectors(tmp_path / "again.safetensors")) == as_lists({1: V[1], 3: V[3]})
    assert list(Vector.load("~/dict.pt", "all", n_layers=4).weights) == [1, 3]


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pt_file_of_anything_else_is_refused_and_runs_no_code(tmp_path):
    for content, message in [
        (MakesAFolder(tmp_path / "ran"), "could run code"),
        ({1: [0.5, 1.0]}, "holds list"),
        (torch.arange(8), "holds torch.int64"),
        (torch.ones(1).expand(2**30), "not a model"),
    ]:
        torch.save(content, tmp_path / "v.pt")
        with pytest.raises(UserError, match=message):
            read_vectors(tmp_path / "v.pt", [1])
    assert not (tmp_path / "ran").exists()


def test_a_cut_off_or_oversized_file_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "v.gguf"
    write_vectors(path, {1: V[0]}, "llama")
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError):
            read_vectors(path)
    monkeypatch.setattr(vector_files, "MAX_BYTES", 10)
    with pytest.raises(UserError, match="not a model"):
        read_vectors(path)


@pytest.mark.parametrize("suffix", [".safetensors", ".gguf", ".npy"])
def test_a_git_lfs_pointer_is_named(tmp_path, suffix):
    path = tmp_path / f"v{suffix}"
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with pytest.raises(UserError, match=r"is a Git LFS pointer.*git lfs pull"):
        read_vectors(path, [1])


def test_a_sparse_tensor_is_refused_before_its_indices_are_used(tmp_path):
    sparse = torch.sparse_coo_tensor([[10**11]], [1.0], (48,), check_invariants=False)
    for tensor in (sparse, torch.ones(8, device="meta")):
        torch.save(tensor, tmp_path / "v.pt")
        with pytest.raises(UserError, match="save it dense"):
            read_vectors(tmp_path / "v.pt", [1])


def test_one_layer_of_a_saved_vector_takes_the_whole_strength(tmp_path):
    vector = Vector({n: np.ones(4) for n in range(3)}).scaled_by({0: 3, 1: 6, 2: 9})
    vector.save(path := tmp_path / "v.safetensors")
    assert np.linalg.norm(Vector.load(path).at(1)[1]) == pytest.approx(2)
    for one in (Vector.load(path, 1), Vector.load(path).only([1])):
        assert np.linalg.norm(one.at(1)[1]) == pytest.approx(6)
