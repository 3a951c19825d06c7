"""Live steering over HTTP, beside transformers' `generate` with a hook, in one run.

    python benchmarks/live.py MODEL [--random-weights] [--arms 3 32] [--compiled-peer]

Every request has a new prompt, vector and strengths, and comes from another process. Rates count
the new tokens of all arms, from sending the request to the last token, so the prompt is included.
"""

import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import peers
import torch
from harness import arguments, load, report, timed
from torch._dynamo.utils import counters

from reasonscope.backend.engine import Engine
from reasonscope.backend.rows import Edit, Row, Sampling
from reasonscope.backend.server.app import make_app
from reasonscope.backend.server.gateway import open_gateway
from reasonscope.clients.live_client import Backend

WORDS = "the a of red stone river because every never small runs under if then so".split()  # noqa: SIM905


def make_request(args, card, n_arms, rng):
    overhead = len(card.prompt([{"role": "user", "content": ""}]))
    words = card.encode(" ".join(rng.choice(WORDS, args.prompt_tokens)))
    text = card.decode(words[: args.prompt_tokens - overhead])
    return {
        "messages": [{"role": "user", "content": text}],
        "steering": [{"values": rng.normal(size=card.d_model).tolist(), "layer": args.layer}],
        "strengths": [0.0, *rng.uniform(-1, 1, n_arms - 1).tolist()],
        "max_tokens": args.new_tokens,
        "temperature": 0,
    }


def ask(url, body):
    """Seconds to the first token and to the last, and each arm's tokens."""
    start, first, tokens = time.perf_counter(), None, [[] for _ in body["strengths"]]
    for message in Backend(url).stream("/v1/arms", body):
        first = first or time.perf_counter() - start
        for news in message["arms"]:
            if "token" in news:
                tokens[news["arm"]].append(news["token"])
    return first, time.perf_counter() - start, tokens


def as_rows(card, body):
    [entry], prompt = body["steering"], card.prompt(body["messages"])
    values, site = torch.tensor(entry["values"]), ("resid", entry["layer"])
    sampling = Sampling(body["max_tokens"])
    return [Row(prompt, (), sampling, (Edit(site, s * values),)) for s in body["strengths"]]


def compiled_generate(network, requests):
    """The seconds of the last request with a static cache. One hook reads a buffer, and stays."""
    [edit], n_arms = requests[0][0].edits, len(requests[0])
    added = torch.zeros(n_arms, 1, len(edit.value), device=network.device, dtype=network.dtype)
    with network.model.layers[edit.site[1]].register_forward_hook(
        lambda module, args, x: x + added if x.shape[1] == 1 else x
    ):
        for rows in requests:
            added.copy_(torch.stack([row.edits[0].value for row in rows])[:, None])
            plain = [replace(row, edits=()) for row in rows]
            _, seconds = timed(peers.generate, network, plain, cache_implementation="static")
    return seconds


def agreement(network, rows, replies):
    """The share of tokens that a plain forced pass also ranks first. bf16 breaks near ties."""
    prompt = rows[0].prompt
    ids = torch.tensor([prompt + reply for reply in replies], device=network.device)
    with peers.steering(network, rows, len(prompt)):
        best = network(ids, logits_to_keep=len(replies[0]) + 1).logits[:, :-1].argmax(-1)
    return float((best == ids[:, len(prompt) :]).float().mean())


def compilations():
    """torch's graphs, and the variants of our own Triton kernels."""
    names = "reasonscope.backend.kernels.triton_attention", "reasonscope.backend.kernels.matmul"
    kernels = [x for name in names if name in sys.modules for x in vars(sys.modules[name]).values()]
    caches = [cache for x in kernels for cache in getattr(x, "device_caches", {}).values()]
    return counters["stats"]["unique_graphs"] + sum(len(cache[0]) for cache in caches)


def time_ours(engine, requests):
    """For each number of arms, what `ask` gives for every request but the first."""
    spawn = multiprocessing.get_context("spawn")
    with open_gateway("127.0.0.1", 0) as gateway, ProcessPoolExecutor(1, spawn) as client:

        def serve(body):
            return client.submit(ask, gateway.url, body).result()

        client.submit(int).result()  # its imports
        start = time.perf_counter()
        gateway.app = make_app(engine, None)
        warm_up, compiled = time.perf_counter() - start, compilations()
        cold = {n: round(1000 * serve(bodies[0])[0]) for n, bodies in requests.items()}
        answers = {n: [serve(body) for body in bodies[1:]] for n, bodies in requests.items()}
    print(f"Warming up took {warm_up:.1f} s, and {compilations() - compiled} kernels came later.")
    print(f"By number of arms, the first token at a new layer took these ms: {cold}.", flush=True)
    return answers


def main():
    parser = arguments(__doc__)
    parser.add_argument("--arms", type=int, nargs="+", default=[3, 32])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--compiled-peer", action="store_true", help="also with a static cache")
    args = parser.parse_args()
    card, network = load(args)
    card = replace(card, stop_tokens=frozenset())  # replies of one length
    rng = np.random.default_rng(0)
    requests = {
        n: [make_request(args, card, n, rng) for _ in range(1 + args.repeats)] for n in args.arms
    }
    answers = time_ours(Engine(card, network, max_rows=128), requests)
    for n, bodies in requests.items():
        firsts, totals, replies = zip(*answers[n], strict=True)
        rows = [as_rows(card, body) for body in bodies[-3:]]
        others = {"`generate`": min(timed(peers.generate, network, each)[1] for each in rows[-2:])}
        if args.compiled_peer and n == args.arms[0]:
            others["compiled"] = compiled_generate(network, rows)
        report(
            f"Live over HTTP: {n} arms, {args.prompt_tokens} + {args.new_tokens} tokens",
            *(statistics.median(totals), others, n * args.new_tokens),
            note=f"first token in {1000 * statistics.median(firsts):.0f} ms; "
            f"{agreement(network, rows[-1], replies[-1]):.0%} of tokens are transformers' choice",
        )


if __name__ == "__main__":
    main()
