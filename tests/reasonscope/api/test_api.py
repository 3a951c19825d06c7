"""The Python API, against plain transformers and on a model whose directions are known."""

import _thread
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pandas as pd
import peft
import plain
import planted
import pytest
import torch
import transformers

import reasonscope as rs
from reasonscope.backend.model.checksum import checksum
from reasonscope.backend.rows import STEER_FROM, Edit, Row, Sampling

PAIRS = pd.DataFrame(
    {
        "prompt": ["How was it?", "And the food?", "Well?"],
        "positive": ["So gloomy.", "Cold, because it rained.", "All are sad"],
        "negative": ["So sunny!", "Warm.", "All are glad"],
    }
)
KEYS = {"weak_prompt": "{question}", "options": ["A", "B"], "gold": "label", "split": "split"}
QUICK = {"max_new_tokens": 12, "steer_from": "last_prompt_token"}
FEW = {"verdict": {"random_directions": 2, "confirm_directions": 2}}
HELPS = rs.Vector({1: planted.direction(planted.ATTEND, 0.1)}, "helps")
LEANS = rs.Vector({1: planted.direction(planted.LEAN, -0.1)}, "leans")


def from_disk(folder):
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return network, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def model(talker):
    return rs.load(talker, device="cpu", memory_gb=0.25, progress=False)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("api")
    planted.save(home / "model")
    planted.save_questions(home / "questions.csv", dev=30, test=80)
    return home


@pytest.fixture(scope="module")
def known(home):
    return rs.load(home / "model", device="cpu", memory_gb=0.25, progress=False)


@pytest.fixture(scope="module")
def task(home):
    return rs.Task(pd.read_csv(home / "questions.csv"), **KEYS)


@pytest.fixture
def ctrl_c():
    """A process that was started in the background would ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def asked(model, text):
    return model.card.prompt([{"role": "user", "content": text}])


@pytest.mark.parametrize("steer_from", [None, "prompt"])
def test_steered_replies_equal_a_plain_hooks(model, talker, steer_from):
    added, network = 4 * torch.randn(48, generator=torch.manual_seed(0)), from_disk(talker)[0]
    ours = model.generate(
        PAIRS["prompt"], rs.Vector({1: added}), -0.5, max_new_tokens=8, steer_from=steer_from
    )
    edit = Edit(("resid", 1), -0.5 * added, at=STEER_FROM[steer_from or "generated"])
    rows = [Row(asked(model, text), (), Sampling(8), (edit,)) for text in PAIRS["prompt"]]
    theirs = [plain.generate(network, row, model.card.stop_tokens)[0] for row in rows]
    assert ours == [model.card.decode(tokens) for tokens in theirs]
    assert ours != model.generate(PAIRS["prompt"], max_new_tokens=8)


def test_an_extracted_vector_is_the_difference_of_plain_means(model, talker):
    network, means = from_disk(talker)[0], {}
    for side in ("positive", "negative"):
        rows = [
            Row(asked(model, q), model.card.encode(a)) for q, a in PAIRS[["prompt", side]].values
        ]
        each = [plain.forward(network, row, 2)[1][len(row.prompt) :].mean(0) for row in rows]
        means[side] = torch.stack(each).mean(0)
    for table in (
        PAIRS,
        PAIRS.to_dict("records"),
        PAIRS.to_dict("list"),
        PAIRS.set_index("prompt"),
    ):
        weights = model.extract(table, layer=2).weights[2]
        np.testing.assert_allclose(weights, means["positive"] - means["negative"], atol=1e-4)


def test_a_method_from_a_notebook_is_used_by_name(model):
    @rs.method("first_pair")
    def first_pair(pairs, model):
        return rs.Vector({pairs.layer: pairs.positive[0] - pairs.negative[0]})

    mine = model.extract(PAIRS, 2, method="first_pair")
    np.testing.assert_allclose(mine.weights[2], model.extract(PAIRS[:1], 2).weights[2], atol=1e-5)
    assert mine.method == "first_pair"


def test_a_method_in_a_plugin_runs_in_a_study_and_an_edit_makes_its_vector_again(
    talker, command, tmp_path
):
    contrast = 'contrasts.c = { positive = ["A"], negative = ["B"], method = "constant" }'
    (tmp_path / "s.toml").write_text(f'model = "{talker}"\nmemory_gb = 0.25\n{contrast}')
    assert 'no method "constant"' in command("run", "s.toml")[0]
    for value in (1, 2):
        (tmp_path / "mine.py").write_text(
            'import reasonscope as rs\n@rs.method("constant")\n'
            f"def constant(pairs, model):\n    return rs.Vector({{pairs.layer: [{value}] * 48}})"
        )
        assert command("run", "s.toml", "--plugin", "mine.py")[0] == 0
        assert set(*rs.open("runs/s").vectors()["c"].weights.values()) == {value}


def test_a_saved_vector_steers_as_it_did(model, tmp_path):
    made = model.extract(PAIRS, 1, name="gloom")
    one_head = rs.Vector({2: torch.ones(1, model.card.d_head).bfloat16()}, site="z", head=1)
    for vector in (made, one_head):
        vector.save(tmp_path / "v.safetensors")
        again = rs.Vector.load(tmp_path / "v.safetensors")
        assert (again.name, again.place, again.method) == (vector.name, vector.place, vector.method)
        np.testing.assert_array_equal(*(list(v.at(0.3).values()) for v in (again, vector)))


def test_planted_vectors_get_their_verdicts_and_the_command_line_resumes_the_run(
    known, task, command, tmp_path
):
    run = known.judge([HELPS, LEANS], task, [1], tmp_path / "run", **QUICK, **FEW)
    table = run.verdicts().set_index("vector")
    assert table["verdict"].to_dict() == {"helps": "improves reasoning", "leans": "shifts a bias"}
    assert "improves reasoning" in run._repr_html_().lower() and "<svg" in run._repr_html_()
    parts = set(tmp_path.glob("run/parts/*/*"))
    assert command(*run.run["command"].split()[1:])[0] == 0
    assert set(tmp_path.glob("run/parts/*/*")) == parts


def test_a_sweeps_scores_are_those_of_the_generated_replies(known, task, home):
    curve = known.sweep(HELPS, task, [-0.5, 1], **QUICK)
    test = pd.read_csv(home / "questions.csv").query("split == 'test'")
    assert list(curve["strength"]) == [-0.5, 0, 1]
    for strength, score in curve[["strength", "score"]].values:
        replies = known.generate(test["question"], HELPS, strength, **QUICK)
        assert score == pytest.approx(np.mean(np.array(replies) == test["label"]))


def test_a_study_file_runs_on_the_loaded_model(known, home, tmp_path, monkeypatch):
    monkeypatch.setattr("reasonscope.precompute.runtime.machine.load_engine", None)
    (tmp_path / "s.toml").write_text('contrasts.c = { positive = ["+"], negative = ["-"] }\n')
    with rs.run(tmp_path / "s.toml", tmp_path / "out", model=known, progress=False) as run:
        assert run.run["model"] == str(home / "model") and list(run.vectors()) == ["c"]


def process_settings():
    return {
        "gc": (gc.get_threshold(), gc.get_freeze_count(), gc.isenabled()),
        "python": (sys.getswitchinterval(), dict(os.environ), os.getcwd(), sys.stdout, sys.stderr),
        "signals": (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "torch": (torch.is_grad_enabled(), torch.get_num_threads(), torch.get_default_dtype()),
        "random": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()),
        "logging": (transformers.logging.get_verbosity(), list(warnings.filters)),
    }


def test_a_passed_in_model_and_the_process_are_left_as_they_were(home, task, known):
    known.sweep(LEANS, task, [1], **QUICK)  # Libraries may change settings as they are imported.
    network, tokenizer = from_disk(home / "model")
    ids = torch.tensor([[5, 6, 7]])

    def state():
        weights = [(w.data_ptr(), w.requires_grad, w.tolist()) for w in network.parameters()]
        modules = [(m.training, len(m._forward_hooks)) for m in network.modules()]
        config = network.config.to_dict(), network.config._attn_implementation
        return weights, modules, config, network(ids).logits.tolist(), process_settings()

    network.train()
    before = state()
    model = rs.load((network, tokenizer), memory_gb=0.25, progress=False)
    run = model.judge(LEANS, task, [1], **QUICK)
    assert list(run.verdicts()["verdict"]) == ["shifts a bias"]
    assert state() == before


def test_a_passed_in_model_that_is_then_edited_is_never_served_old_work(home, task):
    network, tokenizer = from_disk(home / "model")
    model = rs.load(network, tokenizer, memory_gb=0.25, progress=False)
    before = model.sweep(HELPS, task, [1], **QUICK)["score"].iloc[-1]
    answers = tokenizer.convert_tokens_to_ids(["A", "B"])
    network.lm_head.weight.data[answers] = network.lm_head.weight.data[answers[::-1]]
    assert before > 0.8 and model.sweep(HELPS, task, [1], **QUICK)["score"].iloc[-1] < 0.2


def test_each_call_reads_a_passed_in_models_weights_once(talker, monkeypatch):
    model, calls = rs.load(*from_disk(talker), progress=False), []
    counted = lambda *given: calls.append(1) or checksum(*given)  # noqa: E731
    monkeypatch.setattr("reasonscope.api.model.checksum", counted)
    model.generate("Hi", max_new_tokens=2)
    assert len(calls) == 1
    pairs = [{"prompt": f"Is it {n}?", "positive": "Yes", "negative": "No"} for n in range(12)]
    model.extract(pairs, layer=1, method=["probe", "iti"])
    assert len(calls) == 2


def test_every_change_to_a_model_in_memory_changes_its_checksum_and_a_call_does_not(talker):
    network, tokenizer = from_disk(talker)
    network = peft.get_peft_model(network, peft.LoraConfig(target_modules=["q_proj"]))
    block, push = network.base_model.model.model.layers[1], torch.ones(48)
    seen = [checksum(network, tokenizer)]
    rs.load(network, tokenizer, progress=False).generate("Hi", max_new_tokens=2)
    assert checksum(network, tokenizer) == seen[0]
    for change in (
        block.mlp.down_proj.weight.data.neg_,
        lambda: block.mlp.down_proj.weight.data.mul_(0.5),
        network.base_model.disable_adapter_layers,
        lambda: block.register_forward_hook(lambda module, args, x: x + push),
        push.neg_,
        lambda: setattr(network.generation_config, "eos_token_id", 7),
    ):
        change()
        seen.append(checksum(network, tokenizer))
    assert len(set(seen)) == len(seen)


def test_a_hook_that_is_added_later_applies_and_is_told(talker, capsys):
    network, tokenizer = from_disk(talker)
    model, push = rs.load(network, tokenizer, memory_gb=0.25), 9 * torch.ones(48)
    steered = model.generate("Hi", rs.Vector({1: push}), steer_from="prompt", max_new_tokens=6)
    assert steered != model.generate("Hi", max_new_tokens=6)
    network.model.layers[1].register_forward_hook(lambda module, args, x: x + push)
    assert model.generate("Hi", max_new_tokens=6) == steered
    assert "through plain hooks" in capsys.readouterr().out


def test_a_scorer_may_use_the_model_that_it_scores(known, home):
    @rs.scorer("repeats", behaviour=True)
    def repeats(batch):
        again = known.generate([each.item.weak for each in batch], max_new_tokens=12)
        return [each.text == text for each, text in zip(batch, again, strict=True)]

    task = rs.Task(home / "questions.csv", weak_prompt="{question}", scorer="repeats", test=20)
    with torch.inference_mode():
        scores = known.sweep(LEANS, task, torch.tensor([-1.0, 1]), **QUICK)["score"]
        assert known.extract(PAIRS, 1).weights
    assert scores[1] == 1 and scores[0] + scores[2] < 1.2


@pytest.mark.slow
def test_an_interrupt_inside_a_query_is_still_an_interrupt(known, task, monkeypatch, ctrl_c):
    def slow_query(self, *_):
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        self.value("SELECT sum(hash(range)) FROM range(3_000_000_000)")

    monkeypatch.setattr("reasonscope.precompute.runtime.folder.Working.add", slow_query)
    with pytest.raises(KeyboardInterrupt):
        known.sweep(HELPS, task, 1)


def test_an_interrupted_call_stops_at_once_and_the_same_call_then_finishes(
    known, task, tmp_path, ctrl_c
):
    engine, settings = known.engine, process_settings()
    start = engine.rows_run

    def interrupt():
        while engine.rows_run == start:
            time.sleep(0.001)
        _thread.interrupt_main()

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        known.judge(HELPS, task, [-1, 0.5, 1], tmp_path, **QUICK, **FEW)
    stopped = engine.rows_run
    time.sleep(0.3)
    assert engine.rows_run == stopped and not engine.busy and process_settings() == settings
    run = known.judge(HELPS, task, [-1, 0.5, 1], tmp_path, **QUICK, **FEW)
    assert list(run.verdicts()["verdict"]) == ["improves reasoning"]


def test_someones_own_study_is_never_replaced(known, task, tmp_path):
    (tmp_path / "study.toml").write_text("mine")
    with pytest.raises(rs.UserError, match="a study of your own"):
        known.judge(HELPS, task, out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: rs.Vector(torch.ones(48)), "says which layer"),
        (lambda m: rs.Vector({1: torch.ones(2, 48)}), r"shape \[2, 48\]"),
        (lambda m: m.generate("Hi", torch.ones(48)), "Give a reasonscope.Vector, not a Tensor"),
        (lambda m: m.generate("Hi", rs.Vector({1: np.ones(5)})), "needs width 48"),
        (lambda m: m.generate("Hi", HELPS, steer_from="start"), "steer_from is one of"),
        (lambda m: m.generate("Hi", max_new_tokens=0), "max_new_tokens"),
        (lambda m: m.generate(PAIRS), "one column"),
        (lambda m: m.generate("Hi", HELPS, "much"), "finite number"),
        (lambda m: m.generate(["Hi", 3]), "Prompt 2"),
        (lambda m: m.extract(PAIRS.drop(columns="negative")), "negative"),
        (lambda m: m.extract(PAIRS.assign(positive=["a", None, "c"])), "line 2, positive"),
        (lambda m: m.extract(PAIRS, layer=-1), "from 0 to 3"),
        (lambda m: m.extract(PAIRS, method="best"), "Choose from: .*mean_difference"),
        (lambda m: rs.Task(PAIRS, weak_promt="{prompt}"), "Did you mean weak_prompt"),
        (lambda m: m.judge(HELPS, PAIRS), "Give a reasonscope.Task, not a DataFrame"),
        (lambda m: m.judge(HELPS, rs.Task(puzzles="deductive"), sede=1), "Did you mean seed"),
        (lambda m: rs.load(torch.nn.Linear(1, 1)), "and its tokenizer"),
    ],
)
def test_a_mistake_is_one_clear_line(model, call, message):
    with pytest.raises(rs.UserError, match=message):
        call(model)


def test_reading_a_run_needs_no_torch():
    program = """if 1:
        import sys
        sys.modules["torch"] = None
        import reasonscope as rs
        from reasonscope.processes.launch import EXAMPLE
        print(*rs.open(EXAMPLE).verdicts()["verdict"], sep=",")"""
    out = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "shifts a bias" in out.stdout, out.stderr
