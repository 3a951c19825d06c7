"""A whole preset through `reasonscope run`, at a model's true shape with random weights.

    python benchmarks/study.py SHAPE_FOLDER --data FOLDER --limit 8 80
    python benchmarks/study.py SHAPE_FOLDER --bias

Random weights never answer or stop, so some token ids that the tokenizer lacks are made to read as
answers, and others to end the reply. Scores are then chance, and the work is that of a real study.
The SAEs are random too, at the published widths. Several limits are run in turn on one engine.
"""

import argparse
import functools
import shutil
import subprocess
import tempfile
import threading
import time
import tomllib
from collections import Counter, defaultdict
from importlib.resources import files
from pathlib import Path

import numpy as np
import tomli_w
import torch
import torch._dynamo
import transformers
from harness import release, report

from reasonscope import cli
from reasonscope.backend.engine import Engine
from reasonscope.backend.sae import sources as sae_sources
from reasonscope.errors import UserError
from reasonscope.precompute.runtime import machine
from reasonscope.precompute.runtime.runner import Run
from reasonscope.store import Results

ANSWERS = ("TRUE", "FALSE", "UNCERTAIN", "A", "B", "12")
LOADING = ("start", "items", "sae")  # these only check the study, and read data and SAEs


def talking_model(shape, folder, reply_tokens):
    shutil.copytree(shape, folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    count = config.vocab_size // reply_tokens
    blanks = [f"{n:b}".replace("0", " ").replace("1", "\t") for n in range(2 * count)]
    said = [f"\nIf so, then it is.\nAnswer: {answer}\n" for answer in ANSWERS]  # a rule, for DEER
    tokenizer.add_tokens([text + blank for text in said for blank in blanks])
    tokenizer.save_pretrained(folder)
    ends = list(range(config.vocab_size - count, config.vocab_size))
    transformers.GenerationConfig(eos_token_id=ends).save_pretrained(folder)
    return config


def random_saes(folder, d_model, width, layers):
    from sae_lens import TopKSAE, TopKSAEConfig

    device = "cuda" if torch.cuda.is_available() else "cpu"
    for layer in layers:
        config = TopKSAEConfig(d_in=d_model, d_sae=width, k=50, dtype="bfloat16", device=device)
        config.metadata.hook_name = f"blocks.{layer}.hook_resid_post"
        TopKSAE(config).save_model(folder / str(layer))
    return {"folder": "sae/{layer}", "min_explained_variance": -1e9}


def write_study(args, scratch):
    preset = "fixed-bias" if args.bias else "llama-3.1-8b"
    study = tomllib.loads((files("reasonscope") / f"presets/{preset}.toml").read_text())
    d_model = talking_model(args.shape, scratch / "model", args.reply_tokens).hidden_size
    layer = study["layer"] if args.layer is None else args.layer
    study |= {"model": "model", "random_weights": True, "layer": layer}
    if args.bias:
        layers = [layer * 2 // 5, layer]
        sae = random_saes(scratch / "sae", d_model, d_model * 32 // 7, layers)
        # Random weights write no rule, so the stages that need answers go by likelihood.
        study["bias"] |= {"hosted": [], "readouts": ["likelihood", "written"]}
        study["bias"]["mechanism"]["sae_layers"] = {str(each): sae for each in layers}
    else:
        study["sae"] = random_saes(scratch / "sae", d_model, 8 * d_model, [layer, layer + 1])
        study["extraction"] |= {"min_pairs": 2, "samples": args.pair_samples}
        study["circuits"] = {"patch_items": 2}
        study["tasks"]["inductive"] |= {"success": 1e-6, "failure": 1.0}
        for task in study["tasks"].values():
            task["folder"] = str(args.data.absolute() / task["benchmark"])
    if args.memory_gb:
        study["memory_gb"] = args.memory_gb
    (scratch / "study.toml").write_text(tomli_w.dumps(study))
    return scratch / "study.toml"


class Clock:
    """Books each millisecond of a run to loading and compiling, to the engine, or to the rest."""

    def __init__(self):
        self.spans, self.engines, begun = defaultdict(list), set(), []
        step, finish, complete = Engine.step, Run._finish, Run.complete
        Engine.step = self.timed("engine", lambda engine: self.engines.add(engine) or step(engine))
        machine.load_engine = functools.cache(machine.load_engine)
        machine.Machine.engine = self.timed("loading", machine.Machine.engine)
        sae_sources.load_sae = self.timed("loading", sae_sources.load_sae)
        torch._dynamo.on_compile_start(lambda _: begun.append(time.monotonic()))
        torch._dynamo.on_compile_end(lambda _: self.book("loading", begun.pop()))
        Run.complete = lambda *args: (self.lap("start"), complete(*args))
        Run._finish = lambda *args, **named: (finish(*args, **named), self.lap(args[1].stage.name))

    def __enter__(self):
        """Meanwhile, nvidia-smi says five times a second how busy the GPU is."""
        self.readings, self.busy, self.monitor = [], [], None
        if torch.cuda.is_available():
            query = "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"
            self.monitor = subprocess.Popen(
                ["nvidia-smi", *query, "-lms", "200"], stdout=subprocess.PIPE
            )
            numbers = (line for line in self.monitor.stdout if line.strip().isdigit())
            lines = ((time.monotonic(), int(line)) for line in numbers)
            threading.Thread(target=self.readings.extend, args=[lines], daemon=True).start()
        return self

    def __exit__(self, *error):
        if self.monitor:
            self.monitor.terminate()

    def book(self, kind, start):
        self.spans[kind].append((start, time.monotonic()))

    def timed(self, kind, function):
        def call(*args):
            start, result = time.monotonic(), function(*args)
            self.book(kind, start)
            return result

        return call

    def reset(self):
        for engine in self.engines:
            engine.forget()
        release()
        self.totals, self.busy, self.peak, self.start = Counter(), [], 0.0, time.monotonic()

    def lap(self, stage):
        ticks = np.arange(self.start, now := time.monotonic(), 1e-3)
        kinds = np.full(len(ticks), "loading" if stage in LOADING else "rest", object)
        for kind in ("engine", "loading"):
            for start, stop in ticks.searchsorted(self.spans.pop(kind, [])):
                kinds[start:stop] = kind
        seconds = {kind: (kinds == kind).sum() / 1e3 for kind in ("loading", "engine", "rest")}
        line = f"| {stage:<14}{now - self.start:7.1f} s:"
        line += "".join(f"  {kind} {each:6.1f}" for kind, each in seconds.items())
        if self.readings:
            working = ticks[kinds != "loading"][::100]
            self.busy += list(np.interp(working, *np.array(list(self.readings)).T))
        if torch.cuda.is_available():
            peak, held = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
            line += f"  GPU peak {peak / 1e9:.2f} GB, {held / 1e9:.2f} reserved"
            line += f", {torch.cuda.memory_stats().get('num_ooms', 0)} out-of-memory errors so far"
            self.peak = max(self.peak, peak / 1e9)
            torch.cuda.reset_peak_memory_stats()
        print(line, flush=True)
        self.totals.update(seconds)
        self.start = now


def summarise(title, results, clock):
    """Loading and compiling are left out of the time."""
    engine, rest = clock.totals["engine"], clock.totals["rest"]
    [counts] = results.rows("SELECT count(*) AS n, sum(len(tokens))::BIGINT AS new FROM replies")
    run = results.value("SELECT sum(tokens)::BIGINT FROM stages")
    note = f"{counts['n']:,} replies, {counts['new'] or 0:,} new tokens of {run:,} run. "
    note += f"Work outside the engine adds {rest / engine:.0%}"
    if clock.busy:
        note += f". The GPU is {np.mean(clock.busy):.0f}% busy, with a peak of {clock.peak:.2f} GB"
    report(title, engine + rest, note=note)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder that shapes.py wrote")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--data", type=Path, help="a folder for each benchmark")
    which.add_argument("--bias", action="store_true", help="fixed-bias, without hosted models")
    parser.add_argument("--limit", type=int, nargs="+", default=[None])
    parser.add_argument("--only")
    parser.add_argument("--layer", type=int, help="for a model with fewer layers")
    parser.add_argument("--reply-tokens", type=int, default=200, help="roughly their mean")
    parser.add_argument("--pair-samples", type=int, default=0)
    parser.add_argument("--memory-gb", type=float)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, Clock() as clock:
        study, out = write_study(args, Path(scratch)), Path(scratch, "run")
        for limit in args.limit:
            clock.reset()
            try:
                cli.run(str(study), out, limit, args.only)
            except UserError as error:
                print(f"Error: {error}")
            clock.lap("publishing")
            with Results(out) as results:
                summarise(f"The preset at a limit of {limit}", results, clock)
            shutil.rmtree(out)


if __name__ == "__main__":
    main()
