"""The routes that Live reads and makes vectors with, against transformers with plain hooks."""

import json
import shutil
from pathlib import Path

import hub_server
import numpy as np
import plain
import pytest
import serving
import tiny
import torch
from safetensors.numpy import load_file
from served import HELLO, OWN, TONE, WEIGHTS, tone
from served import endless as endless
from served import server as server

from reasonscope import store
from reasonscope.backend.engine import load_engine
from reasonscope.backend.model import read_card
from reasonscope.backend.rows import Row, Sampling
from reasonscope.backend.sae import catalogue
from reasonscope.backend.server.library import Library
from reasonscope.backend.server.protocol import MAX_BODY_BYTES
from reasonscope.clients.live_client import Backend
from reasonscope.clients.live_conversation import Conversation
from reasonscope.errors import UserError
from reasonscope.store.saes import sae_weights
from reasonscope.vectors import Vector
from reasonscope.vectors.transport import from_json, steering_entries


@pytest.fixture
def backend(server):
    return Backend(server.url)


def activations(prompt, reply, layer, kind="resid"):
    return plain.forward(tiny.engine().network, Row(prompt, reply), layer, kind)[1]


@pytest.mark.parametrize("vector", [TONE, OWN, Vector({2: WEIGHTS[0, :16]}, site="z", head=3)])
def test_each_token_is_projected_on_the_unit_vector(backend, vector):
    messages, reply = [{"role": "system", "content": "s"}, *HELLO], [70, 71, 72]
    body = {"messages": messages, "tokens": reply, "steering": steering_entries([vector])}
    found, prompt = backend.post("/v1/projections", body), tiny.engine().card.prompt(messages)
    read = [activations(prompt, reply, layer, vector.site) for layer in vector.weights]
    x = torch.cat(read, 1)[:, 48:] if vector.head else torch.cat(read, 1)
    direction = np.concatenate(list(vector.weights.values()))
    expected = x.numpy() @ direction / np.linalg.norm(direction)
    assert np.allclose(found["projections"], expected, atol=1e-3) and expected.std() > 0.01
    assert ["".join(found["pieces"][a:b]) for a, b in found["messages"]] == ["s", "Hello ☃"]
    assert found["messages"][0][0] == len("<system: ")  # not the "s" that the role begins with
    assert "".join(found["pieces"][found["reply_start"] :]) == tiny.tokenizer().decode(reply)


def test_each_strength_keeps_its_own_history(backend):
    body = {"messages": [], "steering": steering_entries([TONE]), "temperature": 0, "max_tokens": 6}
    turns, card = ("One", "Two"), tiny.engine().card
    talk = serving.converse(Conversation(backend, body), turns, [0, 0.5])
    for strength in (0, 0.5):
        messages = []
        for n, turn in enumerate(turns, 1):
            messages.append({"role": "user", "content": turn})
            row = Row(card.prompt(messages), (), Sampling(6), (tone(strength),))
            tokens, _ = plain.generate(tiny.engine().network, row, card.stop_tokens)
            assert talk.reply(turns[:n], strength).tokens == tokens
            messages.append({"role": "assistant", "content": card.decode(tokens)})
    assert talk.reply(turns[:1], 0).text != talk.reply(turns[:1], 0.5).text


def test_a_stop_cancels_work_that_has_sent_nothing_yet(server, backend, endless, monkeypatch):
    monkeypatch.setattr(
        "reasonscope.backend.server.subscription.Subscription._listen", lambda *_: None
    )
    talk = Conversation(backend, {"messages": []})
    assert talk.advance(("Go on",), [0])
    serving.wait_until(lambda: endless)
    talk.stop()
    serving.wait_until(lambda: not server.engine.busy)
    assert endless[0].results == [None]
    assert not talk.advance(("Go on",), [0]) and talk.problem is None


def test_replies_that_nobody_waits_for_are_given_up(server, backend, endless, monkeypatch):
    monkeypatch.setattr("reasonscope.clients.live_client.UNWATCHED_SECONDS", 0)
    talk = Conversation(backend, {"messages": []})
    talk.advance(("Go on",), [0])
    serving.wait_until(lambda: endless and not server.engine.busy)
    assert endless[0].results == [None] and talk.problem is None


def test_an_every_layer_vector_of_a_70b_model_fits_in_a_request():
    weights = np.random.default_rng(0).standard_normal((80, 8192))
    entries = steering_entries([Vector(dict(enumerate(weights)))])
    assert len(json.dumps(entries)) < MAX_BODY_BYTES / 2


def test_typed_examples_give_their_difference_of_means(backend):
    sides = {"positive": ["So grey.", "All {is} lost."], "negative": ["So bright!"]}
    vector, card = (
        from_json(backend.post("/v1/vectors/contrast", sides | {"layer": 2})),
        tiny.engine().card,
    )
    prompt = card.prompt([{"role": "user", "content": "Tell me something."}])
    positive, negative = (
        [activations(prompt, card.encode(text), 2)[len(prompt) :] for text in texts]
        for texts in sides.values()
    )
    means = [torch.stack([x.mean(0) for x in side]).mean(0) for side in (positive, negative)]
    assert np.allclose(vector.weights[2], means[0] - means[1], atol=1e-3)
    norms = torch.cat(positive + negative).norm(dim=-1)
    assert vector.residual_norm == pytest.approx(norms.quantile(0.5).item(), rel=1e-3)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("arms", {"steering": [{"values": "no!", "layer": 1}], "strengths": [1]}, "base64"),
        ("arms", {"steering": [{"values": "/" * 256, "layer": 1}], "strengths": [1]}, "finite"),
        ("arms", {"strengths": [0, 1], "histories": [HELLO]}, "one for each strength"),
        ("arms", {"strengths": [0, 1], "recorded": [[1]]}, "or null, for each strength"),
        ("arms", {"strengths": [0], "recorded": [[10**9]]}, "ids run from 0"),
        (
            "arms",
            {"strengths": [0], "histories": [[HELLO[0] | {"content": "a" * 2**20}]]},
            "at most",
        ),
        ("options", {"strengths": [0], "options": ["a" * 2000] * 99}, "the limit is 131,072"),
        (
            "vectors/contrast",
            {"positive": ["a" * 2000] * 99, "negative": ["b"]},
            "limit is 131,072",
        ),
        ("projections", {"steering": []}, "no direction"),
        ("options", {"strengths": [0], "options": []}, "options"),
        ("vectors/contrast", {"positive": ["a"], "negative": ["a"]}, "same texts on both sides"),
        ("vectors/contrast", {"positive": ["a"], "negative": ["b"], "layer": 4}, "from 0 to 3"),
        ("vectors/contrast", {"positive": ["a"] * 201, "negative": ["b"]}, "at most 200"),
        ("vectors/contrast", {"positive": ["a"], "negative": ["b"], "file": "x"}, "not supported"),
        ("vectors/named", {"name": "nosuch"}, "no vector 'nosuch'"),
    ],
)
def test_bad_requests_are_named(backend, path, body, message):
    prompted = {} if path.startswith("vectors") else {"messages": HELLO}
    with pytest.raises(UserError, match=message):
        backend.post(f"/v1/{path}", prompted | body)


def test_a_results_file_alone_steers_with_each_feature_that_it_lists(study_run, talker, tmp_path):
    copied = Path(shutil.copy(study_run / store.FILE, tmp_path / "copied.duckdb"))
    with store.Results(study_run) as run:
        listed = run.rows(
            """SELECT DISTINCT sae, feature, layer FROM saes JOIN (SELECT sae, feature
            FROM feature_contexts UNION SELECT sae, feature FROM bias_features) ON sae = name"""
        )
        decoders = {row["sae"]: load_file(sae_weights(run, row["sae"]))["W_dec"] for row in listed}
    library = Library(load_engine(read_card(str(talker)), "cpu"), copied)
    assert len(decoders) > 1
    for row in listed:
        ours = library.feature(row["sae"], row["feature"]).weights[row["layer"]]
        theirs = decoders[row["sae"]][row["feature"]]
        assert np.allclose(ours, theirs / np.linalg.norm(theirs), atol=1e-4)
    with pytest.raises(UserError, match="Choose a feature that the run lists"):
        library.feature(listed[0]["sae"], 10**6)


@pytest.mark.slow
def test_only_the_served_models_published_saes_are_downloaded(tmp_path, monkeypatch):
    """A local hub has a release in SAELens' format, under the name that its catalogue lists."""
    from sae_lens import StandardSAE, StandardSAEConfig
    from sae_lens.saes.sae import SAEMetadata

    metadata = SAEMetadata(hook_name="blocks.1.hook_resid_post")
    sae = StandardSAE(StandardSAEConfig(d_in=48, d_sae=96, metadata=metadata))
    sae.save_model(tmp_path / "1-res-sm")
    model = shutil.copytree(tiny.folder(), tmp_path / "pythia-70m-deduped")
    hub = hub_server.serve(tmp_path, tmp_path / "cache", monkeypatch)
    with serving.backend(model) as other, hub as fetched:
        backend, row = Backend(other.url), sae.W_dec[7].detach().numpy()
        listed = [f"pythia-70m-deduped/{layer}-res-sm" for layer in range(6)]
        assert backend.get("/v1/saes")["neuronpedia"] == listed
        for name in ("some/repository:0", str(tmp_path / "1-res-sm"), "gpt2-small/1-res-jb"):
            with pytest.raises(UserError, match="not at hand"):
                backend.post("/v1/vectors/feature", {"sae": name, "feature": 7})
        assert not fetched
        for name in (listed[1], "pythia-70m-deduped-res-sm:blocks.1.hook_resid_post"):
            vector = from_json(backend.post("/v1/vectors/feature", {"sae": name, "feature": 7}))
            assert np.allclose(vector.weights[1], row / np.linalg.norm(row), atol=1e-6)
        with pytest.raises(UserError, match="from 0 to 95"):
            backend.post("/v1/vectors/feature", {"sae": listed[1], "feature": 96})
    assert {repo for _, repo, _ in fetched} == {"ctigges/pythia-70m-deduped__res-sm_processed"}

    gemma = catalogue.listed("google/gemma-2-9b-it")
    assert {"gemma-2-9b/14-gemmascope-res-16k", "gemma-2-9b-it/20-gemmascope-res-16k"} < set(gemma)
    assert not [name for name in gemma if "mlp" in name or name.endswith("1m")]
