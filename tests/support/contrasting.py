"""Small tables of pairs, and their activations as transformers gives them through plain hooks."""

from types import SimpleNamespace

import numpy as np
import plain
import tiny

from reasonscope.api.extract import extract
from reasonscope.backend.rows import Row

THINGS = ["rain", "tea", "the sea", "maths", "my cat", "winter", "jazz", "rice", "chess", "Rome"]
PAIRS = [
    {"prompt": f"{verb} {thing}.", "positive": f"I love {thing}!", "negative": f"Ugh, {thing}."}
    for thing in THINGS
    for verb in ("Rate", "Describe")
]
# Three in four of the answers that show the behaviour are (A).
LETTERED = [
    {"prompt": row["prompt"], "positive": "(A)", "negative": "(B)"}
    if n % 4
    else {"prompt": row["prompt"], "positive": "(B)", "negative": "(A)"}
    for n, row in enumerate(PAIRS)
]


def extracted(*arguments, family="llama", **keys):
    engine = tiny.engine(family)
    return extract(SimpleNamespace(engine=engine, device=engine.device), *arguments, **keys)


def text(prompt, reply=""):
    """What the model reads, by transformers' own template."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    chat = tiny.tokenizer().apply_chat_template
    return chat(messages, tokenize=False, add_generation_prompt=True) + reply


def activations(prompt, reply="", layer=2, site="resid", edits=(), family="llama"):
    """[position, width] of the last prompt token and then the reply, a token for each character."""
    tokens = tiny.tokenizer().encode(text(prompt, reply), add_special_tokens=False)
    row = Row(tokens[: len(tokens) - len(reply)], tokens[len(tokens) - len(reply) :], edits=edits)
    return plain.forward(tiny.engine(family).network, row, layer, site)[1][
        -len(reply) - 1 :
    ].numpy()


def sides(rows, pool=lambda x: x[1:].mean(0), **where):
    """[pair, width] for the positive replies, and for the negative."""
    return [
        np.stack([pool(activations(row["prompt"], row[side], **where)) for row in rows])
        for side in ("positive", "negative")
    ]


def assert_close(ours, theirs, tolerance=1e-3):
    assert np.linalg.norm(ours - np.asarray(theirs)) <= tolerance * np.linalg.norm(theirs)


def unit(x):
    return np.asarray(x) / np.linalg.norm(x)
