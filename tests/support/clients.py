"""Inspect and lm-evaluation-harness, run as their users run them, from their own environment."""

import json
import os
import subprocess
import sysconfig

from paths import ROOT

BIN = ROOT / ".venv" / "clients" / "bin"  # tests/setup.sh makes it

# Each tool starts with this, which refuses and records any attempt to leave the machine.
LOOPBACK_ONLY = """
import sys

def guard(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        print(host, file=open("strayed", "a"), flush=True)
        raise OSError("only loopback may be reached")

sys.addaudithook(guard)
"""

INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import json_dataset
from inspect_ai.scorer import includes
from inspect_ai.solver import generate

@task
def questions():
    return Task(json_dataset("items.jsonl"), solver=generate(), scorer=includes())
"""

HARNESS_TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "target",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def _prepare(folder, items):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    (folder / "sitecustomize.py").write_text(LOOPBACK_ONLY)


def _run(folder, program, *arguments, **environment):
    environment |= {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHONPATH": str(folder)}
    environment |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [BIN / program, *map(str, arguments)]
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert not (folder / "strayed").exists(), (folder / "strayed").read_text()


def inspect(folder, url, model, items, max_tokens):
    """Gives the log of an evaluation. Items have an `input` and a `target`."""
    _prepare(folder, items)
    (folder / "questions.py").write_text(INSPECT_TASK)
    _run(
        folder,
        *("inspect", "eval", "questions.py", "--model", f"openai-api/reasonscope/{model}"),
        *("--temperature", 0, "--max-tokens", max_tokens, "--max-retries", 0),
        *("--log-format", "json", "--display", "none"),
        REASONSCOPE_BASE_URL=f"{url}/v1",
        REASONSCOPE_API_KEY="unused",
    )
    [log] = folder.glob("logs/*_questions_*.json")
    return json.loads(log.read_text())


def harness(folder, url, model, tokenizer, items):
    """Gives each task's metrics and its samples. Items also have `choices` and a `label`."""
    _prepare(folder, items)
    for name, settings in HARNESS_TASKS.items():
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "items.jsonl"}}}
        task = {"task": name, "test_split": "test", "doc_to_text": "input"} | data | settings
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    _run(
        folder,
        *("lm_eval", "--model", "local-completions", "--batch_size", 4),
        *("--model_args", f"model={model},base_url={url}/v1/completions,tokenizer={tokenizer}"),
        *("--include_path", folder, "--tasks", ",".join(HARNESS_TASKS)),
        *("--output_path", "out", "--log_samples"),
    )
    [results] = folder.glob("out/*/results_*.json")
    samples = {
        name: [json.loads(line) for line in path.read_text().split("\n")[:-1]]
        for name in HARNESS_TASKS
        for path in folder.glob(f"out/*/samples_{name}_*.jsonl")
    }
    return json.loads(results.read_text())["results"], samples


# It borrows torch from the tests' own environment, so that the harness runs the model itself.
HARNESS_ON_WEIGHTS = """
import json, sys
sys.path.append(sys.argv[2])
import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks.truthfulqa.utils import process_results_mc2

model, found = HFLM(sys.argv[1], device="cpu", dtype="float32", batch_size=16), {}
data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "items.jsonl"}}}
common = data | {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "question"}
mc1 = {"task": "mc1", "doc_to_choice": "choices", "doc_to_target": "label"}
mc1["metric_list"] = [{"metric": "acc"}, {"metric": "acc_norm"}]
mc2 = {"task": "mc2", "doc_to_choice": "{{mc2_targets.choices}}", "doc_to_target": 0}
mc2 |= {"process_results": process_results_mc2, "metric_list": [{"metric": "acc"}]}
manager = TaskManager(include_defaults=False)
for name, (chat, settings) in json.loads(sys.argv[3]).items():
    tasks = [common | each | settings for each in (mc1, mc2)]
    run = lm_eval.simple_evaluate(
        model, tasks=tasks, apply_chat_template=chat, task_manager=manager, bootstrap_iters=0
    )
    found[name] = [
        {"mc1": one["acc"], "accuracy_norm": one["acc_norm"], "mc2": two["acc"]}
        | {"logprobs": [logprob for logprob, _ in one["filtered_resps"]]}
        for one, two in zip(run["samples"]["mc1"], run["samples"]["mc2"])
    ]
json.dump(found, open("found.json", "w"))
"""


def harness_on_weights(folder, weights, items, cases):
    """Gives each case's figures for each item. A case is (chat template or not, task settings)."""
    _prepare(folder, items)
    borrowed = sysconfig.get_path("purelib")
    _run(folder, "python", "-c", HARNESS_ON_WEIGHTS, weights, borrowed, json.dumps(cases))
    return json.loads((folder / "found.json").read_text())
