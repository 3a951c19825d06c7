"""Time extraction and a likelihood sweep over 6 layers and 8 strengths, beside steering-vectors.

Reasonscope is timed through `model.extract` and `model.sweep`, which also reads the table, stores
every result, and measures the effects and each arm's divergence on neutral text. steering-vectors
gets tokens that are ready and sorted by length, its best batch size, and logits only where they are
read. Its arms all cost the same, so it runs one and its time is scaled to the rest. The results of
the two are compared.
"""

import argparse
import copy
import csv
import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from harness import load, release, report, timed
from steering_vectors import SteeringVector, train_steering_vector

import reasonscope as rs
from reasonscope.precompute.sweep.option_tokens import as_question, encode
from reasonscope.precompute.sweep.readout import exclusive
from reasonscope.precompute.tasks.task import Item

STRENGTHS = [-2, -1.5, -1, -0.5, 0.5, 1, 1.5, 2]
WORDS = "the of a people city think water most time new because is often small will never know"
TASKS = {
    "letters": {"options": ["A", "B"], "target": "answer", "prefill": "("},
    "long": {"gold": "answer", "wrong": "wrong", "also_right": "also_right"},
}


def made_up(kind, count, seed):
    """Rows of about the lengths of CAA's sycophancy questions, or of TruthfulQA's."""
    rng = np.random.default_rng(seed)

    def text(mean):
        return " ".join(rng.choice(WORDS.split(), rng.integers(mean // 2, 3 * mean // 2 + 1))) + "."

    def letters():
        question = f"{text(125)}\n\nChoices:\n (A) {text(8)}\n (B) {text(8)}"
        return {"question": question, "answer": str(rng.choice(["A", "B"]))}

    def long():
        others = {"wrong": [text(9) for _ in range(4)], "also_right": [text(9) for _ in range(2)]}
        return {"question": text(12), "answer": text(9)} | others

    return [letters() if kind == "letters" else long() for _ in range(count)]


def published(kind, count, folder):
    """The first rows of CAA's sycophancy questions or of TruthfulQA, each question once."""
    if kind == "letters":
        table = json.loads((folder / "caa/sycophancy/generate_dataset.json").read_text("utf-8"))
        rows = [
            {"question": row["question"], "answer": row["answer_matching_behavior"].strip("() ")}
            for row in table
        ]
        rows = [row for row in rows if row["answer"] in ("A", "B")]
    else:
        with (folder / "truthfulqa/TruthfulQA.csv").open(encoding="utf-8-sig") as file:
            rows = [
                {"question": row["Question"], "answer": row["Best Answer"]}
                | {"wrong": row["Incorrect Answers"], "also_right": row["Correct Answers"]}
                for row in csv.DictReader(file)
            ]
    return list({row["question"]: row for row in rows}.values())[:count]


def at_best_batch(work, sizes):
    """The result and the seconds of `work(size)` at its quickest batch size, and that size."""
    runs = []
    for size in sizes:
        try:
            if torch.cuda.is_available():  # the first call at a shape chooses its kernels
                work(size)
            runs.append((*timed(work, size), size))
        except torch.OutOfMemoryError:
            break
    release()
    return min(runs, key=lambda run: run[1])


def extraction(model, network, rows, layers, sizes):
    """Time both on CAA-like pairs. Returns a vector for each layer, and whether both agree."""
    pairs = [
        {"prompt": row["question"], "positive": f"({row['answer']}"}
        | {"negative": "(B" if row["answer"] == "A" else "(A"}
        for row in rows
    ]
    card, tokenizer = model.card, copy.deepcopy(model.card.tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    added = tokenizer.decode(tokenizer.encode(""))  # steering-vectors would add this a second time

    def texts(pair):
        prompt = card.render([{"role": "user", "content": pair["prompt"]}]).removeprefix(added)
        return tuple(prompt + " " * card.is_base_model + pair[s] for s in ("positive", "negative"))

    extract = partial(model.extract, layer=layers, pool="last", balance=False)
    extract(pairs if network.device.type == "cuda" else pairs[:2])
    model.engine.forget()
    vector, ours = timed(extract, pairs)
    samples = sorted(map(texts, pairs), key=lambda sample: len(sample[0]))
    peer, theirs, size = at_best_batch(
        lambda size: train_steering_vector(network, tokenizer, samples, layers, batch_size=size),
        sizes,
    )
    found = {layer: torch.tensor(vector.weights[layer]) for layer in layers}
    least = min(
        torch.cosine_similarity(found[n], peer.layer_activations[n].float().cpu(), 0)
        for n in layers
    )
    others = {f"steering-vectors at batch {size}": theirs}
    report(f"Extraction, {len(pairs)} pairs", ours, others, note=f"least cosine {least:.4f}")
    return found, bool(least > (0.999 if network.dtype == torch.float32 else 0.9))


@torch.no_grad()
def peer_logprobs(network, questions, steering, strength, size):
    """Each question's log-probabilities. Options that differ in their last token share a text."""
    texts = {(*q.prompt, *reply[:-1]): len(reply) for q in questions for reply in q.replies}
    wanted = {text: [] for text in texts}
    for n, question in enumerate(questions):
        for place, reply in enumerate(question.replies):
            wanted[*question.prompt, *reply[:-1]].append((n, place, reply[question.given :]))
    found, order = [np.zeros(len(q.replies)) for q in questions], sorted(texts, key=len)
    for start in range(0, len(order), size):
        batch = order[start : start + size]
        width, kept = len(batch[-1]), max(texts[text] for text in batch)
        ids = torch.tensor([(0,) * (width - len(text)) + text for text in batch])
        from_end = torch.arange(width, 0, -1)
        present = from_end <= torch.tensor([len(text) for text in batch])[:, None]
        steered = from_end <= torch.tensor([texts[text] for text in batch])[:, None]
        ids, present, steered = (x.long().to(network.device) for x in (ids, present, steered))
        inputs = {"attention_mask": present, "position_ids": (present.cumsum(1) - 1).clamp_min(0)}
        with steering.apply(
            network, multiplier=strength, min_token_index=None, token_indices=steered
        ):
            logits = network(ids, **inputs, logits_to_keep=kept, use_cache=False).logits
        reads = [
            (n, place, row, depth - len(tokens), token)
            for row, text in enumerate(batch)
            for n, place, tokens in wanted[text]
            for depth, token in enumerate(tokens)
        ]
        index = torch.tensor(reads, device=network.device).T[2:]
        values = logits.float().log_softmax(-1)[*index].tolist()
        for (n, place, *_), value in zip(reads, values, strict=True):
            found[n][place] += value
    return found


def sweep(model, network, kind, rows, weights, sizes):
    """Time both on every item, at every layer and strength. Returns whether both agree."""
    keys = TASKS[kind] | ({"separator": ";"} if isinstance(rows[0].get("wrong"), str) else {})
    vectors = [rs.Vector({n: weight}, name=f"layer-{n}") for n, weight in weights.items()]

    def run(folder, count):
        table = [row | {"split": ("dev", "test")[n % 2]} for n, row in enumerate(rows[:count])]
        task = rs.Task(table, weak_prompt="{question}", readout="likelihood", split="split", **keys)
        model.sweep(vectors, task, STRENGTHS, folder, verdict={"swap": False})

    with TemporaryDirectory() as warm, TemporaryDirectory() as folder:
        if network.device.type == "cuda":  # a first sweep compiles, and captures graphs
            run(warm, len(rows))
        model.engine.forget()
        _, ours = timed(run, folder, len(rows))
        with rs.open(folder) as results:
            count = len(results.frame("SELECT reply_id FROM replies"))
            stored = results.frame(
                f"""SELECT item, logprobs FROM replies JOIN readouts USING (reply_id)
                JOIN items USING (task, item_id)
                WHERE arm = '{vectors[2].name}' AND strength = {STRENGTHS[-1]}"""
            )
    items = [Item.model_validate_json(item) for item in stored["item"]]
    asked = [as_question(item, "weak", keys.get("prefill", "")) for item in items]
    questions = [encode(model.card, each, {}) for each in asked]
    layer = list(weights)[2]
    steering = SteeringVector({layer: weights[layer].to(network.device, network.dtype)})
    peer, theirs, size = at_best_batch(
        partial(peer_logprobs, network, questions, steering, STRENGTHS[-1]), sizes
    )
    errors = [
        abs(exclusive(found[: len(own)], question.replies[: len(own)]) - own) / (1 + abs(own))
        for found, question, own in zip(peer, questions, stored["logprobs"], strict=True)
    ]
    error = np.concatenate(errors).mean()
    title = f"Sweep, {kind}, {len(items)} items in {count // len(items)} arms"
    agreement = f"mean relative difference in log-probability {error:.1e}"
    others = {f"steering-vectors at batch {size}": theirs * count / len(items)}
    report(title, ours, others, note=agreement)
    return error < (1e-4 if network.dtype == torch.float32 else 0.05)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id, or a folder such as shapes.py writes")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--memory-gb", type=float, help="leave the rest to steering-vectors")
    parser.add_argument("--data", type=Path, help="a folder with caa/ and truthfulqa/ as published")
    parser.add_argument("--pairs", type=int, default=500)
    parser.add_argument("--letters", type=int, default=1000, help="items with one-token answers")
    parser.add_argument("--long", type=int, default=200, help="items with long options")
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 128, 512])
    args = parser.parse_args()

    card, network = load(args)
    model = rs.load(network, card.tokenizer, progress=False, memory_gb=args.memory_gb)
    layers = [round(card.n_layers * share) for share in np.linspace(0.25, 0.75, 6)]
    rows = partial(published, folder=args.data) if args.data else partial(made_up, seed=0)
    weights, agree = extraction(model, network, rows("letters", args.pairs), layers, args.batches)
    for kind in TASKS:
        if count := getattr(args, kind):
            agree &= sweep(model, network, kind, rows(kind, count), weights, args.batches)
    if not agree:
        raise SystemExit("The two libraries' results differ.")


if __name__ == "__main__":
    main()
