import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import requests
import tomli_w
from browser import free_port

from reasonscope.disk.weights import file_hash
from reasonscope.precompute.preview import count_replies
from reasonscope.precompute.runtime import machine, ownership
from reasonscope.precompute.stages.items import load_tasks
from reasonscope.processes import launch, listening
from reasonscope.store import Results
from reasonscope.study.files import PRESETS, load_study

TONE_ONLY = """
model = "{model}"
memory_gb = 0.1
[contrasts.tone]
positive = ["So gloomy."]
negative = ["So sunny!"]
"""


def test_help_imports_nothing_heavy():
    argv = [sys.executable, "-X", "importtime", "-m", "reasonscope", "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "dashboard" in done.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "duckdb", "pydantic", "streamlit"}


def test_init_writes_a_study_that_loads_and_overwrites_nothing(command, tmp_path):
    assert command("init", "mine")[0] == command("init", "paper", "--from", "gemma-2-9b")[0] == 0
    assert load_study("mine.toml").tasks
    assert "Choose another name" in command("init", "paper.toml")[0]
    assert (tmp_path / "paper.toml").read_bytes() == PRESETS["gemma-2-9b"].read_bytes()
    assert "Choose from" in command("init", "other", "--from", "gemma")[0]


def test_run_takes_a_limit_and_a_stage(command, study_file):
    code, out = command("run", study_file, "--limit", 3, "--only", "items")
    assert code == 0 and "reasonscope dashboard runs/study" in out
    with Results("runs/study") as results:
        assert results.column("SELECT DISTINCT count(*) FROM items GROUP BY task, split") == [3]
        assert results.missing("sweep").endswith("--out runs/study --limit 3 --only sweep")


def test_prune_deletes_the_work_of_an_earlier_limit(command, talker, tmp_path):
    task = '[tasks.t]\npuzzles = "deductive"\nextract = false'
    settings = f'model = "{talker}"\nmax_new_tokens = 1\nmemory_gb = 0.1\n{task}'
    (tmp_path / "t.toml").write_text(settings)
    counts = []
    for options in (["--limit", 3], ["--limit", 2], ["--limit", 2, "--prune"]):
        assert command("run", "t.toml", *options)[0] == 0
        counts.append(len(list(tmp_path.glob("runs/t/parts/items/*"))))
    assert counts[0] == counts[2] < counts[1]


def test_a_dry_run_shows_prompts_and_counts_what_the_run_writes(
    command, study_file, results, monkeypatch, tmp_path
):
    monkeypatch.setattr(machine, "load_engine", None)
    code, out = command("run", study_file, "--dry-run")
    assert code == 0 and not list(tmp_path.iterdir())
    assert (
        results.value("SELECT prompt FROM items WHERE task = 'deductive' AND position = 0") in out
    )
    assert "GB of weights" in out
    study = load_study(study_file)
    written = results.value(
        """SELECT count(*) FROM replies WHERE task = 'deductive' AND variant <> 'swapped'
        AND arm IN ('unsteered', 'deductive', 'tone')"""
    )
    assert count_replies(study, load_tasks(study)["deductive"])[0] == written


def test_a_dry_run_shows_the_replies_that_are_scored_and_counts_no_tokens(command, talker):
    task = {"puzzles": "deductive", "readout": "likelihood", "prefill": "Answer:", "train": 8}
    study = {"model": str(talker), "tasks": {"t": task}, "trained": {"v": {"task": "t"}}}
    Path("s.toml").write_text(tomli_w.dumps(study))
    _, out = command("run", "s.toml", "--dry-run", "--limit", 8)
    assert "are scored\nAnswer: Yes\nAnswer: No\n" in out and "Tokens written" not in out


def test_a_busy_port_is_one_line(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = f"Error: Port {port} is in use: choose another with "
        assert command("dashboard", "--port", port)[0] == line + "--port."
        arguments = "--port", free_port(), "--backend-port", port
        assert command("start", *arguments)[0] == line + "--backend-port."


def test_the_dashboard_refuses_a_missing_run_and_needs_a_token_off_loopback(command):
    assert "no run at typo" in command("dashboard", "typo")[0]
    assert "needs a token" in command("dashboard", "--host", "0.0.0.0")[0]


def test_the_dashboard_names_the_usual_slips(command, tmp_path):
    (tmp_path / "runs/a").mkdir(parents=True)
    (tmp_path / "runs/a/results.duckdb").touch()
    command("init", "mine")
    assert "no run at mine.toml" in command("dashboard", "mine.toml")[0]
    assert command("dashboard", "runs")[0].endswith("give runs/*")
    assert "is no URL" in command("dashboard", "runs/a", "--backend", "localhost:8000")[0]


def test_by_default_both_servers_listen_on_loopback_and_report_nothing(command, monkeypatch):
    hosts, launched = [], []

    def bind(host, _):
        hosts.append(host)
        return socket.create_server(("127.0.0.1", 0))

    monkeypatch.setattr(listening, "bind", bind)
    monkeypatch.setattr(os, "execve", lambda _, *given: launched.extend(given))
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]})
    assert command("dashboard")[0] == 0 and "no model" in command("serve")[0]
    assert hosts == ["127.0.0.1", "127.0.0.1"]
    argv, environment = launched
    assert {"--server.address=127.0.0.1", "--browser.gatherUsageStats=false"} <= set(argv)
    assert environment["HF_HUB_DISABLE_TELEMETRY"] == "1"


def answered(supervisor, method, url, **options):
    deadline = time.monotonic() + 240
    while supervisor.poll() is None and time.monotonic() < deadline:
        try:
            if (reply := requests.request(method, url, timeout=60, **options)).ok:
                return reply
        except requests.ConnectionError:
            pass
        time.sleep(0.3)
    pytest.fail(f"{url} never answered")


@pytest.mark.slow
def test_start_steers_live_outlives_its_backend_and_stops_at_ctrl_c(talker, tmp_path):
    (tmp_path / "tone.toml").write_text(TONE_ONLY.format(model=talker))
    # The study has been edited since it last ran: these results are of another model.
    shutil.copytree(launch.EXAMPLE, folder := tmp_path / "runs/tone")
    (folder / "parts").mkdir()
    record = ownership.Record(results=[file_hash(folder / "results.duckdb")])
    (folder / "parts" / ownership.RECORD).write_text(record.model_dump_json())
    for library in ("torch", "streamlit"):
        (tmp_path / f"{library}.py").write_text("raise SystemExit(1)")
    page, backend = free_port(), free_port()
    argv = [sys.executable, "-P", "-m", "reasonscope", "start", "tone.toml"]
    argv += ["--port", str(page), "--backend-port", str(backend)]
    environment = os.environ | {"STREAMLIT_SERVER_HEADLESS": "true"}
    with subprocess.Popen(argv, cwd=tmp_path, env=environment, process_group=0) as supervisor:
        try:
            answered(supervisor, "GET", f"http://127.0.0.1:{page}/_stcore/health")
            children = psutil.Process(supervisor.pid).children()
            [server] = [child for child in children if "serve" in child.cmdline()]
            body = {"model": "tone@0.3", "messages": [{"role": "user", "content": "Hi"}]}
            url = f"http://127.0.0.1:{backend}/v1/chat/completions"
            reply = answered(supervisor, "POST", url, json=body | {"max_tokens": 4})
            assert reply.json()["choices"]
            server.kill()
            with pytest.raises(subprocess.TimeoutExpired):
                supervisor.wait(1)
        finally:
            os.killpg(supervisor.pid, signal.SIGINT)
    assert supervisor.returncode == 0
    assert len(children) >= 2 and not any(child.is_running() for child in children)
