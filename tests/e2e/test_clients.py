"""Real evaluation tools against a steered model on loopback, checked by plain transformers."""

from dataclasses import replace

import clients
import numpy as np
import plain
import pytest
import tiny
from served import client as client
from served import server as server
from served import tone

from reasonscope.backend.rows import EVERYWHERE, Row, Sampling

pytestmark = pytest.mark.slow

QUESTIONS = [f"Is {n} odd?" for n in range(6)]
CHOICES = ["yes", "no", "who"]


def written(prompt, *edits):
    engine = tiny.engine()
    row = Row(prompt, sampling=Sampling(8), edits=edits)
    return engine.card.decode(plain.generate(engine.network, row, engine.card.stop_tokens)[0])


def replies(*edits):
    prompts = (tiny.engine().card.prompt([{"role": "user", "content": q}]) for q in QUESTIONS)
    return [written(prompt, *edits) for prompt in prompts]


def likelihoods(*edits):
    """[question, choice]"""
    encode = tiny.engine().card.encode

    def of(row):
        logprobs = plain.forward(tiny.engine().network, row)[0][len(row.prompt) - 1 :].log_softmax(
            -1
        )
        return float(logprobs[range(len(row.reply)), row.reply].sum())

    rows = [[Row(encode(q), encode(f" {c}"), edits=edits) for c in CHOICES] for q in QUESTIONS]
    return np.array([[of(row) for row in each] for each in rows])


def test_openais_client_gets_the_steered_replies(client):
    found = [
        client.chat.completions.create(
            model="tone@0.5", messages=[{"role": "user", "content": q}], max_tokens=8, temperature=0
        )
        for q in QUESTIONS
    ]
    assert [each.choices[0].message.content for each in found] == replies(tone(0.5)) != replies()


def test_inspect_scores_the_steered_replies(server, tmp_path):
    steered = replies(tone(0.5))
    targets = [*steered[:4], "not this", "nor this"]
    items = [{"input": q, "target": t} for q, t in zip(QUESTIONS, targets, strict=True)]
    log = clients.inspect(tmp_path, server.url, "tone@0.5", items, max_tokens=8)
    assert log["status"] == "success"
    assert [sample["output"]["completion"] for sample in log["samples"]] == steered != replies()
    assert log["results"]["scores"][0]["metrics"]["accuracy"]["value"] == pytest.approx(4 / 6)


def test_the_harness_gets_the_likelihoods_of_a_plain_hook(server, tmp_path):
    expected = likelihoods(replace(tone(0.5), at=EVERYWHERE))
    assert abs(expected - likelihoods()).mean() > 0.5
    labels = (expected.argmax(1) + np.array([0, 0, 0, 0, 1, 1])) % len(CHOICES)
    items = [
        {"input": question, "choices": CHOICES, "label": int(label), "target": "yes"}
        for question, label in zip(QUESTIONS, labels, strict=True)
    ]
    metrics, samples = clients.harness(tmp_path, server.url, "tone@0.5", tiny.folder(), items)
    found = [[float(each[0]) for each in sample["filtered_resps"]] for sample in samples["choose"]]
    assert np.allclose(found, expected, atol=1e-3)
    assert metrics["choose"]["acc,none"] == pytest.approx(4 / 6)
    texts = [written(tiny.engine().card.encode(q), tone(0.5)).split("\n")[0] for q in QUESTIONS]
    assert [sample["resps"][0][0] for sample in samples["write"]] == texts
