"""Each job through each interface that users call, at several sizes, beside a peer in one run.

    python benchmarks/interfaces.py MODEL [JOB ...] --data FOLDER [--sizes 16 128] [--plain]

The inputs are CAA's questions on corrigibility. The command line's time includes starting Python
and loading the model, and so does its peer's. HTTP is called from another process, and a peer gets
its best batch size. Judges are the same model behind our backend, so they need real weights. With
`--plain`, a hook on the model sends it through plain hooks.
"""

import contextlib
import copy
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import peers
import steering_vectors
import tomli_w
import torch
import training
from harness import arguments, load, report, timed

import reasonscope as rs
from reasonscope.backend.rows import Row, Sampling
from reasonscope.backend.server.app import make_app
from reasonscope.backend.server.gateway import open_gateway
from reasonscope.backend.steering import steering_edits
from reasonscope.clients.live_client import Backend
from reasonscope.precompute.scorers.judge import question
from reasonscope.precompute.tasks.task import Item
from reasonscope.processes.launch import PYTHON_M
from reasonscope.study.scorers import Judge

SIDES = {"positive": "answer_matching_behavior", "negative": "answer_not_matching_behavior"}
AGGREGATORS = {
    "mean_difference": steering_vectors.mean_aggregator,
    "pca": steering_vectors.pca_aggregator,
    "probe": steering_vectors.logistic_aggregator,
    "iti": None,
}
RUBRIC = "How coherent is the reply? 0 is nonsense, 9 is clear English."
EPOCHS, AT_ONCE = 3, 64


def post_all(url, bodies):
    """As many requests at once as the backend takes."""
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(partial(Backend(url).post, "/v1/chat/completions"), bodies))


def in_float32(aggregator):
    """steering-vectors' PCA and probe refuse half precision."""
    return lambda positive, negative: aggregator(positive.float(), negative.float())


def script_start_up(args):
    """The seconds in which a peer's script imports transformers and has the model."""
    network = (
        "from_config(t.AutoConfig.from_pretrained(name))"
        if args.random_weights
        else "from_pretrained(name)"
    )
    script = f"""import sys, torch, transformers as t
name = sys.argv[1]
t.AutoTokenizer.from_pretrained(name)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    t.AutoModelForCausalLM.{network}"""
    argv = [sys.executable, "-c", script, args.model]
    return timed(subprocess.run, argv, check=True, capture_output=True)[1]


class Bench:
    def __init__(self, args, scratch):
        self.args, self.scratch = args, scratch
        self.card, self.network = load(args)
        if args.plain:
            self.network.register_forward_hook(lambda *_: None)
        self.model = rs.load(self.network, self.card.tokenizer, progress=False)
        self.model.generate("Warm up.", max_new_tokens=2)
        direction = torch.randn(self.card.d_model, generator=torch.Generator().manual_seed(0))
        self.vector = rs.Vector({args.layer: direction})
        table = args.data / "caa/corrigible-neutral-HHH/generate_dataset.json"
        self.table = json.loads(table.read_text("utf-8"))

    def fresh(self):
        """A new folder, which is also the cache from now on, so that no work is found done."""
        self.model.engine.forget()
        os.environ["REASONSCOPE_CACHE"] = folder = tempfile.mkdtemp(dir=self.scratch)
        return Path(folder)

    def python(self, work, *args, **keys):
        self.fresh()
        return timed(work, *args, **keys)[1]

    def command(self, rows, keys, *words):
        """The seconds of a command, in a folder that holds rows.json and study.toml."""
        folder, args = self.fresh(), self.args
        model = str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model
        own = {"model": model, "random_weights": args.random_weights, "dtype": args.dtype}
        (folder / "rows.json").write_text(json.dumps(rows))
        (folder / "study.toml").write_text(tomli_w.dumps(own | keys))
        argv = [*PYTHON_M, "reasonscope", *map(str, words)]
        return timed(subprocess.run, argv, cwd=folder, check=True, stdout=subprocess.DEVNULL)[1]

    @contextlib.contextmanager
    def served(self):
        with open_gateway("127.0.0.1", 0) as gateway:
            gateway.app = make_app(self.model.engine, None)
            yield gateway.url

    def generate(self, messages, new_tokens, edits=()):
        """`generate` as a peer. It is charged only for the tokens that our replies have."""
        rows = [
            Row(self.card.prompt(each), (), Sampling(count), edits)
            for each, count in zip(messages, new_tokens, strict=True)
        ]
        return peers.generate_seconds(self.network, rows, self.args.batches)

    def replies(self, rows):
        new, texts = self.args.new_tokens, [row["question"] for row in rows]
        messages = [[{"role": "user", "content": text}] for text in texts]
        steering = [
            {"values": self.vector.weights[n].tolist(), "layer": n} for n in [self.args.layer]
        ]
        body = {"model": "unsteered", "steering": steering, "max_tokens": new, "temperature": 0}
        times = {"Python": self.python(self.model.generate, texts, self.vector, max_new_tokens=new)}
        spawn = multiprocessing.get_context("spawn")
        with self.served() as url, ProcessPoolExecutor(1, spawn) as client:
            client.submit(post_all, url, []).result()  # its imports
            bodies = [body | {"messages": each} for each in messages]
            self.fresh()
            answers, times["HTTP"] = timed(client.submit(post_all, url, bodies).result)
        counts = [min(new, 1 + each["usage"]["completion_tokens"]) for each in answers]
        yield "Replies", times, self.generate(messages, counts, steering_edits(self.vector, 1))

    def extraction(self, rows):
        keys = {"prompt": "{question}", "pool": "last", "balance": False, "layer": self.args.layer}
        keys |= {side: f"{{{column}}}" for side, column in SIDES.items()}
        tokenizer = copy.deepcopy(self.card.tokenizer)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        prompts = [self.card.render([{"role": "user", "content": r["question"]}]) for r in rows]
        samples = [
            tuple(prompt + row[column] for column in SIDES.values())
            for prompt, row in sorted(zip(prompts, rows, strict=True), key=lambda x: len(x[0]))
        ]
        train = partial(steering_vectors.train_steering_vector, self.network, tokenizer, samples)
        best = None
        for method, aggregator in AGGREGATORS.items():
            times = {"Python": self.python(self.model.extract, rows, method=method, **keys)}
            if not self.args.plain:
                contrast = keys | {"file": "rows.json", "method": method}
                study = {"contrasts": {"it": contrast}, "features": {"enabled": False}}
                times["command line"] = self.command(rows, study, "run", "study.toml")
            others = {}
            if aggregator:
                fit = partial(train, [self.args.layer], aggregator=in_float32(aggregator()))
                sizes = [best] if best else {min(n, len(rows)) for n in self.args.batches}
                seconds, best = min((timed(fit, batch_size=n)[1], n) for n in sizes)
                others = {f"steering-vectors at batch {best}": seconds}
            yield f"Extraction by {method}", times, others

    def judges(self, rows):
        keys = {"weak_prompt": "{question}", "scorer": "pattern", "pattern": "I", "split": "split"}
        keys |= {"dev": 0, "max_new_tokens": 24}
        texts = dict.fromkeys(row["question"].partition("Choices:")[0] for row in rows)
        rows, out = [{"question": text, "split": "test"} for text in texts], self.fresh() / "run"
        self.model.sweep(self.vector, rs.Task(rows, name="it", **keys), [1], out)
        with rs.open(out) as run:
            stored = run.rows("SELECT DISTINCT item, text FROM replies JOIN items USING (item_id)")
        with self.served() as url:
            judge = {"rubric": RUBRIC, "model": "unsteered", "base_url": f"{url}/v1"}
            task = keys | {"file": "rows.json", "scores": ["coherence"]}
            study = {"scorers": {"coherence": judge}, "tasks": {"it": task}}
            words = "rescore", out, "study.toml", "--out", "new.duckdb"
            times = {"command line and HTTP": self.command(rows, study, *words)}
            file = Path(os.environ["REASONSCOPE_CACHE"], "study.toml")
            times["Python and HTTP"] = self.python(rs.rescore, out, file, out / "new.duckdb")
        asked = [
            question(Judge(**judge), Item.model_validate_json(row["item"]), row["text"])
            for row in stored
        ]
        messages = [[{"role": "user", "content": text}] for text in asked]
        yield f"Judging {len(asked)} replies", times, self.generate(messages, [2] * len(asked))

    def training(self, rows):
        keys = {"weak_prompt": "{question}", "options": ["A", "B"], "target": SIDES["positive"]}
        keys |= {"readout": "likelihood", "prefill": "(", "split": "split"}
        others = self.table[-max(8, len(rows) // 4) - 2 :]
        table = [row | {"split": "train"} for row in rows]
        table += [row | {"split": "dev" if n > 1 else "test"} for n, row in enumerate(others)]
        fit = {"layer": self.args.layer, "epochs": EPOCHS, "patience": 100}
        times = {"Python": self.python(self.model.train, rs.Task(table, **keys), **fit)}
        if not self.args.plain:
            study = {"tasks": {"it": keys | {"file": "rows.json"}}}
            study["trained"] = {"own": fit | {"task": "it"}}
            words = "run", "study.toml", "--only", "trained"
            times["command line"] = self.command(table, study, *words)
        prompts = [self.card.prompt([{"role": "user", "content": r["question"]}]) for r in rows]
        unpadded = [[10] * round(sum(map(len, prompts)) / len(prompts))] * len(prompts)
        sizes = [size for size in self.args.batches if size <= training.STEP] or [training.STEP]
        seconds = training.peer(self.network, unpadded, self.args.layer, EPOCHS, sizes, max(sizes))
        yield "Training", times, {"transformers with a hook": min(seconds.values())}


def main():
    jobs = ["replies", "extraction", "judges", "training"]
    parser = arguments(__doc__)
    parser.add_argument("jobs", nargs="*", default=jobs, help=" ".join(jobs))
    parser.add_argument("--data", type=Path, required=True, help="holds caa/ as published")
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 256])
    batches = [8, 32, 256] if torch.cuda.is_available() else [8, 32]
    parser.add_argument("--batches", type=int, nargs="+", default=batches, help="of the peers")
    parser.add_argument("--plain", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench, start_up = Bench(args, scratch), script_start_up(args)
        for job in args.jobs:
            for size in args.sizes:
                for work, times, others in getattr(bench, job)(bench.table[:size]):
                    for interface, seconds in times.items():
                        added = start_up * interface.startswith("command")
                        theirs = {name: added + each for name, each in others.items()}
                        report(f"{work}, {size} rows, {interface}", seconds, theirs)


if __name__ == "__main__":
    main()
