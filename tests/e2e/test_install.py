"""A wheel built from the sdist, and a git install, both work outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from paths import ROOT

USE = """
import pathlib, sys
from reasonscope import schema
from reasonscope.backend.model import pieces
from reasonscope.precompute.tasks import puzzles
from reasonscope.processes import launch
from reasonscope.study.files import load_study, write_study

site = pathlib.Path(sys.argv[1])
assert all(pathlib.Path(m.__file__).is_relative_to(site) for m in (launch, pieces, puzzles))
assert launch.APP.is_relative_to(site) and "replies" in schema.tables()
assert load_study(write_study("mine")).tasks and load_study("quick").tasks
"""


def call(*argv, cwd, **options):
    done = subprocess.run(argv, cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout") / "reasonscope"
    skipped = shutil.ignore_patterns(".venv", ".git", ".*_cache", "__pycache__", "runs", "dist")
    return shutil.copytree(ROOT, copy, symlinks=True, ignore=skipped)


def from_sdist(checkout, folder):
    call(sys.executable, "-m", "build", "--no-isolation", "-o", folder / "dist", cwd=checkout)
    return next(folder.glob("dist/*.whl"))


def from_git(checkout, folder):
    author = (
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    )
    for step in (["init"], ["add", "-A"], [*author, "commit", "-m", "Everything"]):
        call("git", *step, cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", [from_sdist, from_git])
@pytest.mark.slow
def test_an_install_is_whole_and_works_elsewhere(checkout, tmp_path, source):
    site = tmp_path / "site"
    cheaply = "--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--target", site
    call(sys.executable, "-m", "pip", "install", *cheaply, source(checkout, tmp_path), cwd=tmp_path)

    places = {name: name for name in ("backend", "precompute")} | {"reasonscope": ""}
    places |= {name: f"dashboard/{name}" for name in ("pages", ".streamlit")}
    for name, place in places.items():
        for folder, _, files in os.walk(checkout / name):
            installed = site / "reasonscope" / place / Path(folder).relative_to(checkout / name)
            assert [file for file in files if not (installed / file).exists()] == []
    assert not (site / "backend").exists()

    environment = os.environ | {"PYTHONPATH": str(site)}
    call(sys.executable, "-c", USE, site, cwd=tmp_path, env=environment)
    assert "dashboard" in call(site / "bin/reasonscope", "--help", cwd=tmp_path, env=environment)
