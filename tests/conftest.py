"""One finished tiny study for all tests, and an environment that reaches no outside service."""

import os
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest
from filelock import FileLock

pytest_plugins = ["browser"]


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """The same folder in every xdist process."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def _closed_world(shared_folder):
    with socket.socket() as unanswered, pytest.MonkeyPatch.context() as patch:
        unanswered.bind(("127.0.0.1", 0))
        patch.setenv(
            "REASONSCOPE_NEURONPEDIA_URL", "http://{}:{}".format(*unanswered.getsockname())
        )
        patch.setenv("REASONSCOPE_CACHE", str(shared_folder / "cache"))
        patch.delenv("REASONSCOPE_TOKEN", raising=False)
        yield


@pytest.fixture(scope="session")
def talker(shared_folder):
    """The folder of a tiny random model whose replies are words and answers."""
    import talker

    folder = shared_folder / "talker"
    with FileLock(shared_folder / "talker.lock"):
        if not folder.exists():
            talker.save(folder)
    return folder


@pytest.fixture(scope="session")
def study_file(shared_folder, talker):
    """support/study.toml, beside the model that it names."""
    path = shared_folder / "study.toml"
    with FileLock(shared_folder / "talker.lock"):
        if not path.exists():
            shutil.copy(Path(__file__).parent / "support/study.toml", path)
    return path


@pytest.fixture(scope="session")
def study_run(shared_folder, study_file):
    """The folder of that study's finished run. Copy it before changing it."""
    from reasonscope.precompute.pipeline import run_study
    from reasonscope.study.files import load_study

    folder, finished = shared_folder / "tiny", shared_folder / "tiny.finished"
    with FileLock(shared_folder / "tiny.lock"):
        if not finished.exists():
            run_study(load_study(study_file), folder, source=str(study_file))
            finished.touch()
    return folder


@pytest.fixture(scope="session")
def results(study_run):
    from reasonscope.store import Results

    with Results(study_run) as opened:
        yield opened


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process. Gives the exit code or message, and the output."""
    from reasonscope import cli

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["reasonscope", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, capsys.readouterr().out

    return call
