"""Models without a chat template: in a study's texts, on the server and in the check."""

import shutil

import families
import plain
import pytest
import requests
import serving

from reasonscope.backend.model import read_card
from reasonscope.backend.rows import Row, Sampling
from reasonscope.errors import UserError
from reasonscope.precompute.check import check
from reasonscope.precompute.sweep.checks import check_template
from reasonscope.precompute.sweep.neutral import PASSAGES, PROMPT, neutral_rows
from reasonscope.study import Study

GPT2 = "openai-community/gpt2"


def study_of(model, **settings):
    contrasts = {"tone": {"positive": ["a"], "negative": ["b"]}}
    return Study(model=str(model), device="cpu", contrasts=contrasts, **settings)


def test_neutral_text_runs_on_from_its_prompt_and_template_arguments_are_refused():
    card = read_card(GPT2)
    row = neutral_rows(card, {})[0]
    assert [*row.prompt, *row.reply] == card.tokenizer.encode(f"{PROMPT} {PASSAGES[0]}")
    check_template(card, study_of(GPT2))
    with pytest.raises(UserError, match="no chat template to take enable_thinking"):
        check_template(card, study_of(GPT2, chat_template={"enable_thinking": False}))


@pytest.mark.parametrize("family", ["gpt2", "mamba"])
def test_the_server_continues_a_message_as_plain_text(tmp_path, family):
    model = shutil.copytree(families.folder(family), tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    with serving.backend(model) as server:
        card = server.engine.card
        settings = {"model": card.name, "max_tokens": 6, "temperature": 0}

        def post(route, **body):
            reply = requests.post(f"{server.url}/v1/{route}", json=settings | body, timeout=60)
            assert reply.ok, reply.text
            return reply.json()["choices"][0]

        chat = post("chat/completions", messages=[{"role": "user", "content": " Hi"}])
        text = post("completions", prompt=" Hi")["text"]
        row = Row(card.tokenizer.encode(" Hi"), (), Sampling(6))
        tokens = plain.generate(server.engine.network, row, card.stop_tokens)[0]
    assert tokens and chat["message"]["content"] == text == card.decode(tokens)


@pytest.mark.slow
def test_the_check_passes_on_gpt2_and_a_hybrid_and_names_a_family_that_it_cannot_compare(capsys):
    assert check(study_of(GPT2, memory_gb=2))
    assert check(study_of(families.folder("jamba"), layer=0))
    assert "plain hooks" in capsys.readouterr().out
    with pytest.raises(UserError, match="TransformerLens cannot run a helium model"):
        check(study_of(families.folder("helium")))
