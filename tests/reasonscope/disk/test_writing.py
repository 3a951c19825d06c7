"""Every command that writes a file: it replaces only its own output, and whole or not at all."""

import os
import resource
import shutil
import stat
from contextlib import contextmanager

import numpy as np
import pytest
import safetensors.numpy
from paths import FORMAT_1

from reasonscope.disk import writing
from reasonscope.errors import UserError
from reasonscope.schema.__main__ import rewrite
from reasonscope.vectors.files import read_metadata, write_vectors

RUN = FORMAT_1
WRITERS = {
    "out.html": ("report", RUN, "--html"),
    "out.safetensors": ("export", RUN, "tone", "--strength", 0.3, "--out"),
    "out.gguf": ("export", RUN, "tone", "--strength", 0.3, "--out"),
}
RELEASED_REPORT = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Findings of quick</title>"""


@pytest.fixture
def cli(command, monkeypatch):
    monkeypatch.setattr(
        "reasonscope.views.charts.to_svg", lambda chart: ""
    )  # drawing takes seconds
    return lambda *arguments: command(*arguments)[0]


@contextmanager
def full_disk(room=100):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", WRITERS)
def test_an_empty_file_as_mktemp_leaves_it_is_written(cli, tmp_path, name):
    (path := tmp_path / name).touch()
    assert cli(*WRITERS[name], name) == 0 and path.stat().st_size


def save_theirs(path):
    if path.suffix == ".safetensors":
        safetensors.numpy.save_file({"lm_head.weight": np.ones((4, 4), "f4")}, path)
    elif path.suffix == ".gguf":
        write_vectors(path, {1: np.ones(4)}, "llama")  # without our metadata, as repeng writes it
    else:
        path.write_text("<!doctype html><title>Findings of my own</title>")
    return path.read_bytes()


@pytest.mark.parametrize("name", WRITERS)
def test_a_command_replaces_its_own_output_and_anothers_only_by_force(cli, tmp_path, name):
    theirs = save_theirs(path := tmp_path / name)
    assert "add --force" in cli(*WRITERS[name], name) and path.read_bytes() == theirs
    assert cli(*WRITERS[name], name, "--force") == 0
    ours, first = path.read_bytes(), path.stat().st_ino
    assert ours != theirs

    with full_disk():
        assert cli(*WRITERS[name], name).startswith(f"Error: Cannot write {name} (")
    assert path.read_bytes() == ours and os.listdir(tmp_path) == [name]
    assert cli(*WRITERS[name], name) == 0 and path.stat().st_ino != first


def test_a_report_spares_the_study_and_the_results_and_replaces_a_released_one(cli, tmp_path):
    cli("init", "mine")
    shutil.copy(RUN, "copy.duckdb")
    assert "add --force" in cli("report", "copy.duckdb", "--html", "mine.toml")
    assert "file itself" in cli("report", "copy.duckdb", "--html", "copy.duckdb", "--force")
    (tmp_path / "old.html").write_text(RELEASED_REPORT)
    assert cli("report", "copy.duckdb", "--html", "old.html") == 0


def test_a_link_to_a_models_weights_is_refused_too(cli, tmp_path):
    theirs = save_theirs(blob := tmp_path / "blob.safetensors")
    (tmp_path / "model.safetensors").symlink_to(blob)
    export = *WRITERS["out.safetensors"], "model.safetensors"
    assert "add --force" in cli(*export) and blob.read_bytes() == theirs
    blob.chmod(0o600)
    assert cli(*export, "--force") == 0
    assert read_metadata(blob)["vector"] == "tone" and stat.S_IMODE(blob.stat().st_mode) == 0o600


def test_a_full_disk_leaves_no_half_study_or_page(cli, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Mine.\n\n## Tables\n")
    with full_disk():
        assert "Cannot write mine.toml" in cli("init", "mine")
        with pytest.raises(UserError, match="Cannot write"):
            rewrite(page)
    assert os.listdir(tmp_path) == ["page.md"] and page.read_text() == "Mine.\n\n## Tables\n"
    rewrite(page)
    assert page.read_text().startswith("Mine.\n\n## Tables\n\n### `run`")


def test_the_schema_is_written_only_into_a_page_with_its_heading(tmp_path):
    (path := tmp_path / "README.md").write_text("Mine.")
    with pytest.raises(UserError, match="not a page with the heading"):
        rewrite(path)
    assert path.read_text() == "Mine."


def test_force_replaces_no_folder_or_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(UserError, match="not a plain file"), writing.output(path, bool, True):
            pass
