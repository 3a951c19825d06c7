"""A first run on other people's machines: simulated ones, and this one's GPU if it has any."""

import hashlib
import os
import pty
import re
import shutil
import subprocess
import sys
import termios
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import tiny
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from reasonscope.backend.analysis.likelihood import reply_logprobs
from reasonscope.backend.engine import Engine, sampling
from reasonscope.backend.engine.taps import Mean
from reasonscope.backend.model import devices, load_network, read_card, resolve_precision
from reasonscope.backend.rows import Edit, Row, Sampling
from reasonscope.errors import UserError
from reasonscope.precompute.pipeline import run_study
from reasonscope.precompute.runtime.machine import Machine
from reasonscope.precompute.runtime.stage import Part
from reasonscope.precompute.stages import bias_features
from reasonscope.processes import start as together
from reasonscope.store import Results
from reasonscope.study.files import load_study

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update it."


@pytest.fixture
def pretend(monkeypatch):
    """Make torch report another machine."""

    def old_driver():
        raise RuntimeError(OLD_DRIVER)

    def become(found=None, capability=(9, 0), cuda="13.0", hip=None, driver=True):
        accelerator = found and torch.device(found)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: accelerator)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: int(bool(found)))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "init", old_driver)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Card")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120"])
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (15e9, 16e9))
        monkeypatch.setattr(devices, "shutil", SimpleNamespace(which=lambda name: driver))
        native = SimpleNamespace(triton=SimpleNamespace(enabled=True))
        monkeypatch.setitem(vars(torch.backends), "python_native", native)
        devices.triton_problem.cache_clear()

    yield become
    devices.triton_problem.cache_clear()


def large_card():
    """Of 7 billion parameters, and with no weights to load."""
    config = transformers.LlamaConfig()
    return replace(read_card(tiny.folder()), name="large", config=config)


@pytest.mark.parametrize(
    ("machine", "device", "dtype", "reason"),
    [
        ({"driver": False}, "cpu", "float32", None),
        ({"found": "cuda"}, "cuda", "bfloat16", None),
        ({"found": "cuda", "capability": (7, 5)}, "cuda", "float32", None),
        ({"found": "cuda", "capability": (7, 0)}, "cpu", "float32", "older than this build"),
        ({"found": "cuda", "hip": "7.0", "cuda": None}, "cpu", "float32", "AMD GPUs are untested"),
        ({"found": "mps", "driver": False}, "cpu", "float32", "Apple GPUs are untested"),
        ({}, "cpu", "float32", "driver on your system is too old (found version 12040). Check"),
        ({"cuda": None}, "cpu", "float32", "has no CUDA"),
    ],
)
def test_auto_takes_only_an_nvidia_gpu_that_works(pretend, machine, device, dtype, reason):
    pretend(**machine)
    found = devices.find_device("auto").type, resolve_precision([large_card()], "auto", "auto")
    assert found == (device, dtype)
    assert reason in devices.unused_gpu() if reason else devices.unused_gpu() is None
    assert resolve_precision([large_card()], "auto", "float16") == "float16"


@pytest.mark.parametrize(
    ("native", "stored", "dtype"),
    [
        (True, ["bfloat16"], "bfloat16"),
        (False, ["bfloat16"], "float32"),
        (True, ["float16"], "float32"),
        (True, ["bfloat16", "float32"], "float32"),
    ],
)
def test_a_cpu_uses_bfloat16_if_it_has_it_and_no_weight_is_rounded(
    monkeypatch, native, stored, dtype
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    monkeypatch.setattr(devices, "has_cpu_kernels", lambda _: True)
    cards = [replace(large_card(), config=transformers.LlamaConfig(dtype=each)) for each in stored]
    assert resolve_precision(cards, "cpu", "auto") == dtype


def test_a_cpu_does_not_round_an_adapter_into_a_bfloat16_base(monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda _: True)
    base = replace(large_card(), config=transformers.LlamaConfig(dtype="bfloat16"))
    assert resolve_precision([base], "cpu") == "bfloat16"
    assert resolve_precision([replace(base, base=base.checkpoints[0])], "cpu") == "float32"


def test_a_multimodal_model_is_stored_in_the_dtype_of_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda _: True)
    (tmp_path / "config.json").write_text('{"model_type": "gemma3", "torch_dtype": "bfloat16"}')
    tiny.tokenizer().save_pretrained(tmp_path)
    assert resolve_precision([read_card(tmp_path)], "cpu") == "bfloat16"


def test_a_named_gpu_is_used_or_refused_with_the_cause(pretend):
    pretend("mps", driver=False)
    assert devices.find_device("mps").type == "mps"
    pretend("cuda", hip="7.0", capability=(9, 4))
    assert not devices.has_triton(devices.find_device("cuda"))
    assert not torch.backends.python_native.triton.enabled
    with pytest.raises(UserError, match='no device "cuda:1"'):
        devices.find_device("cuda:1")
    pretend()
    with pytest.raises(UserError, match=r"driver .* too old"):
        devices.find_device("cuda")


def test_device_precision_size_and_a_useless_gpu_are_told_before_loading(pretend, monkeypatch):
    pretend()
    said = []
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16e9))
    with pytest.raises(UserError, match=r'27\.0 GB .* set dtype to "bfloat16"'):
        load_network(large_card(), say=said.append)
    loading, reason = said
    assert loading == "Loading large on cpu in float32: 27.0 GB."
    assert reason.startswith("No GPU is used.") and "too old" in reason


def test_a_t4_is_told_of_half_precision_before_any_download(pretend):
    said = []
    pretend("cuda", capability=(7, 5))
    with pytest.raises(UserError, match='set dtype to "float16"'):
        load_network(large_card(), say=said.append)
    assert "Running without Triton" in said[1]


def test_no_operand_of_a_draw_on_a_gpu_is_larger_than_the_noise_or_the_logits():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            sizes.extend(x.numel() for x in args if isinstance(x, torch.Tensor))
            return function(*args, **kwargs or {})

    with torch.device("meta"):
        noise, raw, by_row = torch.empty(2**22), torch.empty(8, 49152), torch.empty(8)
    with Watch():
        sampling._choose(noise, None, raw, by_row, by_row.int(), by_row)
    assert max(sizes) == len(noise)


@pytest.mark.parametrize(("device", "most"), [("mps", 1), ("cpu", 4)])
def test_jobs_take_turns_on_an_apple_gpu(study_file, tmp_path, device, most):
    machine = Machine(load_study(study_file).model_copy(update={"device": device}), tmp_path)
    inside, crowds = set(), []

    def work(number, worker):
        inside.add(number)
        time.sleep(0.2 if device == "cpu" else 0.02)
        crowds.append(len(inside))
        inside.remove(number)
        return {}

    for number in range(4):
        machine.start([Part(work, number)])
    assert len(list(machine.ended())) == 4 and max(crowds) == most


def test_reading_a_tap_waits_for_a_step_on_an_apple_gpu(monkeypatch):
    engine, done = tiny.engine(), Mean(("resid", 0))
    engine.run([Row([5], [6])], [done])
    for module in ("engine.driver", "engine.taps"):
        monkeypatch.setattr(f"reasonscope.backend.{module}.turn", lambda _: devices._APPLE_TURN)
    with ThreadPoolExecutor(1) as pool:
        reads = []

        def read_meanwhile(x):
            reads.append(pool.submit(done.take, 0))
            with pytest.raises(TimeoutError):
                reads[0].result(0.1)
            return x

        engine.run([Row([5], [6])], [Mean(("resid", 0), read_meanwhile)])
        assert reads[0].result(30).shape == (48,)


def test_a_model_that_is_refused_is_tried_once_for_all_jobs(study_file, tmp_path, monkeypatch):
    load = Mock(wraps=load_network)
    monkeypatch.setattr("reasonscope.backend.engine.load_network", load)
    study = load_study(study_file).model_copy(update={"memory_gb": 1e-6})
    machine = Machine(study, tmp_path)
    for _ in range(3):
        with pytest.raises(UserError, match="raise memory_gb"):
            machine.engine(study.model)
    assert load.call_count == 1


def test_start_on_windows_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setattr(together, "sys", SimpleNamespace(platform="win32"))
    with pytest.raises(UserError, match="WSL 2"):
        together.run_together("quick", tmp_path, 0, 0)


@pytest.mark.slow
def test_random_weights_fetch_no_published_sae(monkeypatch):
    asked = []
    card = replace(large_card(), name="meta-llama/Llama-3.1-8B-Instruct")
    monkeypatch.setattr(bias_features, "card_of", lambda study: card)
    monkeypatch.setattr("reasonscope.backend.sae.sources.load_sae", lambda *args: None)
    monkeypatch.setattr(
        "reasonscope.backend.sae.sources.describe_published", lambda *args: asked.append(args)
    )
    study = load_study("fixed-bias").model_copy(update={"layer": 13})
    plain = study.bias.mechanism.model_copy(update={"sae": None, "sae_layers": None})
    study = study.model_copy(update={"bias": study.bias.model_copy(update={"mechanism": plain})})
    for random_weights, count in ((True, 0), (False, 2)):
        for step in (bias_features.check, bias_features.fetch):
            step(study.model_copy(update={"random_weights": random_weights}))
        assert len(asked) == count


class Hub(BaseHTTPRequestHandler):
    """Serves the tiny model as the Hugging Face hub would."""

    def do_HEAD(self):
        path = tiny.folder() / self.path.rpartition("/")[2]
        listing = "/tree/" in self.path
        content = path.read_bytes() if path.is_file() else b"[]"
        self.send_response(200 if path.is_file() or listing else 404)
        self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.mark.slow
def test_a_download_shows_progress_during_a_run(tmp_path):
    (tmp_path / "study.toml").write_text(
        'model = "some/model"\ndevice = "cpu"\nmemory_gb = 0.1\n'
        'contrasts.tone = { positive = ["So gloomy."], negative = ["So sunny!"] }\n'
    )
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        env = {name: x for name, x in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hub"), "TERM": "xterm"}
        command = [sys.executable, "-m", "reasonscope", "run", "study.toml"]
        child = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=theirs, stderr=theirs)
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while written := terminal.read(4096):
                shown += written
        hub.shutdown()
    assert child.wait() == 0, shown
    after_the_line = shown.decode().partition("Loading some/model on cpu in float32")[2]
    assert re.search(r"model\.safetensors.*100%", after_the_line), shown


@pytest.mark.cuda
@on_a_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_study_finishes_without_a_c_compiler(study_file, tmp_path, dtype):
    shutil.copytree(study_file.with_name("talker"), tmp_path / "talker")
    text = study_file.read_text().replace('device = "cpu"', f'dtype = "{dtype}"')
    (tmp_path / "study.toml").write_text(text.replace("memory_gb = 0.25", "memory_gb = 4"))
    env = {name: x for name, x in os.environ.items() if name not in ("CC", "CXX")}
    command = [sys.executable, "-m", "reasonscope", "run", "study.toml", "--out", "run"]
    ended = subprocess.run(
        command, cwd=tmp_path, env=env | {"PATH": ""}, capture_output=True, text=True
    )
    print(ended.stdout, ended.stderr)
    assert ended.returncode == 0 and "Running without Triton" in ended.stdout
    with Results(tmp_path / "run") as results:
        assert set(results.column("SELECT state FROM stages")) == {"done"}
        assert torch.cuda.get_device_name() in results.run["hardware"]


@pytest.mark.cuda
@on_a_gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it takes the whole card")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_full_card_shrinks_the_batch_which_then_grows_back(tmp_path, dtype):
    wide = {"vocab_size": 128_000, "hidden_size": 256, "intermediate_size": 32_768}
    tiny.config(**wide, initializer_range=0.05).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    card = read_card(tmp_path)
    engine = Engine(card, load_network(card, "cuda", dtype, random_weights=True), memory_gb=13)
    edits = (Edit(("resid", 1), torch.ones(256)),)
    rows = [
        Row([3 + n] * 40, (), Sampling(100, 1.0, n, stop=frozenset()), edits) for n in range(1024)
    ]

    def limits():
        executor = engine._executor
        return engine._scheduler._max_rows, executor.pass_tokens, executor.cache.n_cells

    full, expected = limits(), engine.run(rows)
    engine._scheduler.resize(full[2])  # its graphs hold the memory that they work in
    assert engine._executor.cache.layers
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - 2**28, dtype=torch.uint8, device="cuda")
    ticket = engine.submit(rows)
    for _ in range(150):
        engine.step()
    squeezed = limits()
    del ballast
    while engine.busy:
        engine.step()
    for _ in range(10):
        engine.run(rows[:1])
    same = sum(a.tokens == b.tokens for a, b in zip(ticket.results, expected, strict=True))
    print(f"{dtype}: {full} to {squeezed} to {limits()}; {same} of {len(rows)} replies the same")
    assert squeezed[0] < full[0] and limits() == full
    # Another batch rounds otherwise, which turns a near tie. Half precision has many of those.
    assert dtype != "float32" or same >= 0.99 * len(rows)
    forced = [replace(rows[end.row], reply=end.tokens, sampling=None) for end in ticket.results]
    drawn = torch.tensor([end.logprobs for end in ticket.results])
    gaps = (torch.stack(reply_logprobs(engine, forced)) - drawn).abs().mean(1)
    print(f"The worst reply's log-probabilities are {gaps.max():.1e} from a forced pass")
    assert gaps.max() < (1e-3 if dtype == "float32" else 0.05)


def test_a_finished_run_leaves_no_engine_for_the_next_one_to_make_room_for(
    study_file, tmp_path, monkeypatch
):
    engines, load = weakref.WeakSet(), Machine._load
    monkeypatch.setattr(Machine, "_load", lambda *args: (engines.add(e := load(*args)), e)[1])
    run_study(load_study(study_file), tmp_path, only="contrasts")
    assert Results(tmp_path).vectors() and not engines
