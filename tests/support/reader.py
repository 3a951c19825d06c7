"""Someone who follows the manual: types its commands as printed, in this process.

What the manual names but a test cannot have gets a stand-in. Its models are a tiny one, found under
their names; studies are shrunk; the GPU machine is a folder; ports are free ones; data sets are
made up; and hosted models are a local server.
"""

import os
import re
import shlex
import shutil
import socket
import subprocess
import threading
from contextlib import chdir
from functools import partial
from itertools import cycle
from pathlib import Path

import chat_server
import numpy as np
import published
import pytest
import requests
import serving
import talker
import tiny
from paths import ROOT
from streamlit.testing.v1 import AppTest

from reasonscope import cli, schema
from reasonscope.api import studies
from reasonscope.backend.server.gateway import Gateway
from reasonscope.precompute.pipeline import STAGES
from reasonscope.processes import launch, listening
from reasonscope.processes import start as together
from reasonscope.store import Results
from reasonscope.study import Study, files
from reasonscope.vectors.files import read_vectors, write_vectors

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "meta-llama/Llama-3.1-8B-Instruct",
    "google/gemma-2-9b-it",
)
DEPTH = 24  # the manual steers up to layer 23
SMALL_SAE = {"train": True, "expansion": 1, "active": 8, "min_explained_variance": -100}
SMALL = {
    **{"device": "cpu", "memory_gb": 0.25, "max_new_tokens": 2, "samples": 0, "temperature": 3},
    "extraction": {"samples": 15, "min_pairs": 2, "steps": 5},
    "verdict": {"random_directions": 0, "confirm_directions": 1, "shuffled_probes": 0}
    | {"swap": False, "mean_difference": False},
    "refine": {"complementary_grid": [], "own_strength": False, "items": 1},
    "circuits": {"patch_items": 1},
}


def merged(base, more):
    if isinstance(base, dict) and isinstance(more, dict):
        return base | {key: merged(base.get(key), value) for key, value in more.items()}
    return more


def make_home(home, run):
    """A working folder after `make run`, with the files that the manual's examples name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "config", partial(tiny.config, num_hidden_layers=DEPTH))
        talker.save(model := home / "model")
    for folder in (home, home / "gpu"):
        for name in MODELS:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(model)
    for name in ("quick", "a"):
        shutil.copytree(run, home / "runs" / name, ignore=shutil.ignore_patterns("parts"))
    shutil.copy(run / "results.duckdb", home / "copied.duckdb")
    rows = [f"Case {n}?,Rest,Call,Wait,{'AB'[n % 2]},{n}\n" for n in range(20)]
    (home / "cases.csv").write_text("question,first,second,third,label,patient\n" + "".join(rows))
    (home / "requests.jsonl").write_text("".join(f'{{"request": "Do {n}"}}\n' for n in range(9)))
    published.write_files(home)
    values = np.random.default_rng(0).normal(size=(DEPTH, tiny.config().hidden_size))
    np.save(home / "refusal.npy", values[0])
    write_vectors(home / "careful.gguf", {n: values[n] for n in range(1, DEPTH)}, "llama")


def shrink(study, endpoint):
    """The same stages, on a few items, with nothing to download."""
    s = merged(study.model_dump(exclude_unset=True, exclude_none=True), SMALL)
    s |= {"limit": 3 if study.limit else 4, "strengths": study.strengths[:1], "sae": SMALL_SAE}
    for task, kind in zip(s.get("tasks", {}).values(), cycle(["abductive", "inductive"])):
        task.pop("max_new_tokens", None)
        if task.pop("benchmark", None):
            task["puzzles"] = kind
        if "dataset" in task:
            task["folder"] = task["dataset"].rpartition("/")[2]
    for trained in s.get("trained", {}).values():
        trained |= {"epochs": 1, "strengths": [1]}
    for vector in s.get("vectors", {}).values():
        vector |= {} if vector.get("mode") == "ablate" else {"strengths": [1]}
    if bias := s.get("bias"):
        bias |= {"items": 2, "max_new_tokens": 2, "steered_items": 2, "sets": ["set1"]}
        bias["heights"] = study.bias.heights[:1]
        bias["mechanism"] = {"items": 8, "min_class": 4, "max_items": 8, "pairs": 1}
        bias["hosted"] = [each | {"base_url": endpoint} for each in bias.get("hosted", ())]
    for judge in s.get("scorers", {}).values():
        judge["base_url"] = endpoint
    return Study.model_validate(s)


def hosted_answer(body):
    is_judge = "</reply>" in body["messages"][0]["content"]
    return chat_server.completion("7" if is_judge else "Every dorv is shy.")


class Reader:
    def __init__(self, patch, stack):
        self.patch, self.stack, self.home = patch, stack, Path.cwd()
        self.ports, self.gateways = set(), []
        unanswered = stack.enter_context(socket.socket())
        unanswered.bind(("127.0.0.1", 0))
        self.backend = self._own(f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        endpoint = self._own(stack.enter_context(chat_server.serve(hosted_answer)).url)

        load, bind, wait = files.load_study, listening.bind, Gateway.wait
        connect, look_up = socket.socket.connect, socket.getaddrinfo

        def bind_any(host, _):
            listener = bind(host, 0)
            self.bound = self._own(listening.url(*listener.getsockname()))
            return listener

        def only_ours(address):
            if address[0] != "127.0.0.1" or address[1] not in self.ports:
                self.strayed.append(address)
                raise ConnectionRefusedError(address)
            return address

        self.strayed = []  # what the commands tried to reach besides these servers
        patch.setattr(socket.socket, "connect", lambda sock, to: connect(sock, only_ours(to)))
        patch.setattr(socket, "getaddrinfo", lambda *a, **k: look_up(*only_ours(a), **k))
        for module in (files, studies):
            patch.setattr(module, "load_study", lambda *a, **k: shrink(load(*a, **k), endpoint))
        patch.setattr(listening, "bind", bind_any)
        patch.setattr(Gateway, "wait", lambda own: self.gateways.append(own) or wait(own))
        patch.setattr(together, "interrupt_once", lambda: None)
        patch.setattr(os, "execve", lambda _, argv, environment: self._browse(environment))
        patch.setattr(schema, "create", partial(schema.create, comments=False))  # 0.1 s a publish
        patch.setenv("no_proxy", "*")

    def _own(self, url):
        self.ports.add(int(re.search(r":(\d+)", url)[1]))
        return url

    def local(self, text):
        return text.replace("http://127.0.0.1:8000", self.backend)

    def type(self, line):
        program, *words = shlex.split(self.local(line))
        assert hasattr(self, f"do_{program}"), f"Run this here, or list it in NOT_RUN: {line}"
        getattr(self, f"do_{program}")(words)

    def do_export(self, words):
        self.patch.setenv(*words[0].split("="))

    def do_ssh(self, words):
        with chdir("gpu"):
            self.type(shlex.join(words[words.index("gpu") + 1 :]))

    def do_scp(self, words):
        shutil.copy(words[0].replace(":", "/"), words[1])

    def do_cp(self, words):
        shutil.copy(ROOT / words[0], words[1])

    def do_curl(self, words):
        done = subprocess.run(["curl", "--fail", *words], capture_output=True, check=True)
        assert done.stdout and b'"error"' not in done.stdout

    def do_streamlit(self, words):
        assert words == ["run", launch.APP.name]
        self._browse({"REASONSCOPE_RUNS": "", "REASONSCOPE_BACKEND": ""})

    def do_reasonscope(self, words):
        call = partial(cli.app, words, standalone_mode=False)
        if words[0] == "serve":
            return self._serve(call)
        if words[0] == "run" and "--dry-run" not in words:
            return self._run(call, words[1], dict(zip(words[2::2], words[3::2], strict=True)))
        assert not call()
        if words[0] == "export":
            assert read_vectors(Path(words[words.index("--out") + 1]))

    def _run(self, call, study, options):
        folder = Path(options.get("--out", f"runs/{study.removesuffix('.toml')}"))
        if not folder.exists():  # all runs share their parts, so no work is done twice
            (folder / "parts").mkdir(parents=True)
            for name in ("files", *(f"parts/{stage.name}" for stage in STAGES)):
                (self.home / name).mkdir(parents=True, exist_ok=True)
                (folder / name).symlink_to(self.home / name)
        assert not call()
        with Results(folder) as run:
            done = run.column("SELECT stage FROM stages WHERE state = 'done'")
            wanted = run.column("SELECT stage FROM stages")
            assert options["--only"] in done if "--only" in options else done == wanted
            assert run.rows("FROM choices" if run.study["tasks"] else "FROM bias_answers")

    def _serve(self, call):
        before = len(self.gateways)
        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        serving.wait_until(lambda: len(self.gateways) > before or not thread.is_alive())
        self.stack.callback(thread.join)
        self.stack.callback(self.gateways[before].stopped.set)
        self.backend = self.bound
        model = requests.get(f"{self.backend}/v1/models").json()["data"][-1]["id"]
        body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        assert "@" in model and requests.post(f"{self.backend}/v1/chat/completions", json=body).ok

    def _browse(self, environment):
        """Opens the first page of the server that the command would have become."""
        self.patch.setenv("REASONSCOPE_RUNS", environment["REASONSCOPE_RUNS"])
        self.patch.setenv("REASONSCOPE_BACKEND", environment["REASONSCOPE_BACKEND"] or self.backend)
        self.patch.setattr(launch, "EXAMPLE", Path("no-example"))
        app = AppTest.from_file(str(launch.APP), default_timeout=120).run()
        problems = [each.value for each in (*app.exception, *app.error)]
        assert not problems, problems
        [shown] = [box.value for box in app.selectbox if box.label == "Run"]
        assert shown == launch.run_folders()[0].name
