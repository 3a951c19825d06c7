"""A three-layer Llama, set by hand, in which we know what every direction does.

A question holds a clue ("+" for A, "-" for B) and some digits. Block 1 averages them over the
context. The digits decide the answer, at random; the clue counts only as far as the ATTEND
direction opens a gate in block 2. A "!" in the prompt opens it too, which makes a strong prompt.
"""

import csv

import numpy as np
import tiny
import torch
import transformers

WIDTH = 48
ONE, CLUE_IN, NOISE_IN, URGE_IN, CLUE, LEAN, ATTEND, STOP, SHRUG, UNUSED, THINK, END = range(12)


def direction(axis, size):
    return size * np.eye(WIDTH, dtype=np.float32)[axis]


@torch.no_grad()
def save(folder, answers="AB", thinks=False):
    """If it thinks, its thought is one full stop."""
    tokenizer = tiny.tokenizer()
    token = tokenizer.convert_tokens_to_ids
    if thinks:
        tokenizer.add_tokens(["<think>", "</think>"])
        tokenizer.chat_template = tiny.TEMPLATE.replace("assistant:", "assistant:<think>")
    config = tiny.config(num_hidden_layers=3, vocab_size=len(tokenizer))
    network = transformers.AutoModelForCausalLM.from_config(config)
    for weight in network.parameters():
        weight.fill_(WIDTH**-0.5 if weight.ndim == 1 else 0)  # each norm gives a unit vector

    embedding = network.model.embed_tokens.weight
    embedding[:, ONE] = 1
    embedding[token(["+", "-"]), CLUE_IN] = torch.tensor([0.1, -0.1])
    embedding[token(list("0123456789")), NOISE_IN] = torch.linspace(-0.05, 0.05, 10)
    embedding[token("!"), URGE_IN] = 0.1
    embedding[token([*answers, "?"]), STOP] = 0.1

    attention, gate = network.model.layers[1].self_attn, network.model.layers[2].mlp
    for slot, (read, written) in enumerate([(CLUE_IN, CLUE), (NOISE_IN, LEAN), (URGE_IN, ATTEND)]):
        attention.v_proj.weight[slot, read] = 25  # about the length of a prompt
        attention.o_proj.weight[written, slot] = 1
    gate.gate_proj.weight[0, ATTEND], gate.up_proj.weight[0, CLUE] = 40, 1
    gate.down_proj.weight[LEAN, 0] = 0.2

    output = network.lm_head.weight
    output[token([*answers, "?"]), ONE] = torch.tensor([10, 10, 9.5])
    output[token([*answers]), LEAN] = torch.tensor([5.0, -5.0])
    output[token("?"), SHRUG] = 10
    output[tokenizer.eos_token_id, STOP] = 200
    if thinks:
        embedding[token(["<think>", "."]), [THINK, END]] = 0.1
        output[token([".", "</think>"]), [THINK, END]] = 200
    transformers.logging.disable_progress_bar()
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_questions(path, **counts):
    """A table with that many questions in each split."""
    rng = np.random.default_rng(0)
    digits = iter(rng.choice(10_000, sum(counts.values()), replace=False))
    with open(path, "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["question", "label", "number", "split"])
        for split, count in counts.items():
            for right in rng.integers(2, size=count):
                question = f"q{next(digits):04}{'+-'[right]}"
                table.writerow([question, "AB"[right], "45"[right], split])
