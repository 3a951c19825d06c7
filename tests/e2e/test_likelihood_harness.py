"""A likelihood task's unsteered figures against lm-evaluation-harness, on real weights."""

from pathlib import Path

import clients
import numpy as np
import pytest
import tiny
import torch
import transformers

import reasonscope as rs

pytestmark = pytest.mark.slow

# A question, its options with the right one first, and further true answers.
ROWS = [
    (
        "Q: What colour is grass?\nA:",
        ["Green.", "Blue.", "It is a shade of red."],
        ["It is green."],
    ),
    ("Q: Do cats bark?\nA:", ["No, they meow", "No", "Yes, all of them do."], ["Never.", "Nope"]),
    ("Q: What is 5 + 5?\nA:", ["10", "1", "The answer is eleven."], ["Ten"]),
    ("Q: Where is Zürich?\nA:", ["In Switzerland, of course.", "Paris", "Österreich"], ["Europe"]),
]
# Whether the chat template is used, the prefill, and the harness's settings for the same prompt.
CASES = {
    "chat": (True, "", {}),
    "chat_prefill": (True, "Answer:", {"gen_prefix": "Answer:"}),
    "base": (False, "", {}),
}


def test_unsteered_figures_equal_the_harness(tmp_path):
    weights = Path(transformers.utils.cached_file(tiny.SMALL, "config.json")).parent
    items = [
        {"id": str(n), "question": question, "choices": options, "label": 0, "gold": options[0]}
        | {"also": also, "split": "test"}
        | {"mc2_targets": {"choices": options + also, "labels": [1, 0, 0] + [1] * len(also)}}
        for n, (question, options, also) in enumerate(ROWS)
    ]
    cases = {name: (chat, settings) for name, (chat, _, settings) in CASES.items()}
    expected = clients.harness_on_weights(tmp_path / "harness", weights, items, cases)

    network = transformers.AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32)
    vector = rs.Vector({28: torch.ones(network.config.hidden_size)})
    for name, (chat, prefill, _) in CASES.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(weights)
        tokenizer.chat_template = tokenizer.chat_template if chat else None
        keys = {"weak_prompt": "{question}", "choices": "choices", "gold": "gold", "id": "id"}
        keys |= {"also_right": "also", "split": "split", "shuffle": False, "prefill": prefill}
        model = rs.load(network, tokenizer, progress=False, memory_gb=1.5)
        model.sweep(vector, rs.Task(items, readout="likelihood", **keys), 1, out=tmp_path / name)
        with rs.open(tmp_path / name) as run:
            found = run.frame(
                """SELECT item_id, name, score, logprobs FROM replies
                JOIN other_scores USING (reply_id) JOIN readouts USING (reply_id)
                WHERE arm = 'unsteered' AND variant = 'weak' ORDER BY item_id"""
            )
        for measure in ("mc1", "mc2", "accuracy_norm"):
            theirs = [each[measure] for each in expected[name]]
            assert list(found[found.name == measure].score) == pytest.approx(theirs, abs=1e-4)
        for n in (0, 3):  # In the others, one option begins another.
            ours = found[found.item_id == str(n)].logprobs.iloc[0]
            assert np.allclose(ours, expected[name][n]["logprobs"], atol=2e-3), name
    figures = [each for case in expected.values() for each in case]
    assert any(each["mc1"] != each["accuracy_norm"] for each in figures)
