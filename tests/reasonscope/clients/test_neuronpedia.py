import json
import pickle
import sqlite3

import neuronpedia_server
import pytest
from diskcache.core import MODE_PICKLE

from reasonscope.clients.neuronpedia import FeatureId, Listing, Neuronpedia
from reasonscope.disk.cache import cache_folder, open_cache
from reasonscope.errors import UserError

ONE = FeatureId("tiny/1-res", 3)


@pytest.fixture
def server(monkeypatch, tmp_path):
    with neuronpedia_server.serve() as server:
        monkeypatch.setenv("REASONSCOPE_NEURONPEDIA_URL", server.url)
        monkeypatch.setenv("REASONSCOPE_CACHE", str(tmp_path))
        yield server


@pytest.fixture
def client(server):
    return Neuronpedia(backoff=0)


def test_features_are_batched_matched_by_whole_id_and_cached(server, client):
    ids = [FeatureId(sae, i) for sae in neuronpedia_server.SAES for i in range(80, 10, -1)]
    found, problem = client.fetch(ids + ids)
    assert problem is None and [len(asked) for asked in server.requests] == [100, 40]
    assert [found[id].explanations[0] for id in ids] == [f"about {sae} {i}" for sae, i in ids]
    assert found[ids[0]].promoted == [" so", " thus"]
    assert Neuronpedia().fetch(ids) == (found, None) and len(server.requests) == 2


def test_omitted_features_are_asked_for_again_and_unexplained_ones_are_kept(server, client):
    unexplained = FeatureId("tiny/1-res", neuronpedia_server.UNEXPLAINED)
    omitted = [FeatureId("tiny/1-res", neuronpedia_server.WIDTH), FeatureId("other/1-res", 3)]
    for _ in range(2):
        found, problem = client.fetch([*omitted, unexplained, ONE])
        assert problem is None and set(found) == {unexplained, ONE}
    assert found[unexplained].explanations == []
    assert [len(asked) for asked in server.requests] == [4, 2]


def test_another_saes_feature_is_never_taken_for_ours(server, client):
    other = neuronpedia_server.feature("tiny/2-res", ONE.feature, scored=False)
    server.faults = [json.dumps([other]).encode(), json.dumps(other).encode()]
    assert client.fetch([ONE]) == ({}, None)
    with pytest.raises(UserError, match="has no feature"):
        client.look_up(ONE)


def listing(width=neuronpedia_server.WIDTH, id="tiny/1-res", layer=1, hook="resid_post"):
    config = {"metadata": {"hook_name": f"blocks.{layer + (hook == 'resid_pre')}.hook_{hook}"}}
    row = {"neuronpedia": id, "width": width, "layer": layer, "config": json.dumps(config)}
    return Listing.of(row)


@pytest.mark.parametrize(
    ("sae", "why"),
    [
        (listing(8000), "fewer than this SAE's 8,000"),
        (listing(1024), "fewer"),
        (listing(999), "more"),
        (listing(8), "more"),
        (listing(layer=2), "of layer 1, and this SAE reads layer 2"),
        (listing(layer=0), "of layer 1"),
        (listing(id="other/1-res"), "does not list"),
    ],
)
def test_an_id_that_is_another_saes_explains_nothing(client, sae, why):
    found, problem = client.explain(sae, [3, 5])
    assert found == {} and why in problem and not client.vouches_for(sae)


@pytest.mark.parametrize("sae", [listing(), listing(layer=0, hook="resid_pre")])
def test_an_id_is_checked_once_and_an_outage_decides_nothing(server, client, sae):
    server.faults = [403]
    assert client.explain(sae, [3])[0] == {} and not client.mismatch(sae)
    for feature in (300, 500):
        assert list(client.explain(sae, [feature])[0]) == [FeatureId(sae.id, feature)]
    assert [len(asked) for asked in server.requests] == [48, 48, 1, 1]


def test_each_server_has_its_own_entries(client, monkeypatch):
    client.fetch([ONE])
    with neuronpedia_server.serve() as other:
        monkeypatch.setenv("REASONSCOPE_NEURONPEDIA_URL", other.url)
        assert client.cached([ONE]) and not Neuronpedia().cached([ONE])
        assert other.requests == []


def test_passing_faults_are_retried(server, client):
    server.faults = [429, 500]
    assert ONE in client.fetch([ONE])[0]


@pytest.mark.parametrize(
    ("faults", "reason"),
    [
        ([404], "answered 404"),
        ([429] * 3, "answered 429"),
        ([500] * 3, "answered 500"),
        ([b"<html>Slow down</html>"], "not in JSON"),
        ([b'{"features": []}'], "unknown format"),
        (["cut"], "gave no answer"),
    ],
)
def test_a_failure_is_named_and_not_cached(server, client, faults, reason):
    server.faults = list(faults)
    found, problem = client.fetch([ONE])
    assert found == {} and reason in problem and client.cached([ONE]) == {}
    assert ONE in client.fetch([ONE])[0]


@pytest.mark.parametrize("fault", ["hang", "drip"])
def test_a_server_that_never_finishes_meets_the_deadline(server, fault):
    server.faults = [fault] * 3
    found, problem = Neuronpedia(deadline=0.4, backoff=0).fetch([ONE])
    assert found == {} and "answer" in problem


def test_a_failure_keeps_earlier_batches_and_ends_the_work(server, client):
    server.faults = [None, 403]
    found, problem = client.fetch(FeatureId("tiny/1-res", i) for i in range(350))
    assert len(found) == 100 and "403" in problem and len(server.requests) == 2


def test_look_up_puts_the_best_explanation_first(server, client):
    feature = client.look_up(ONE)
    assert feature.explanations[0] == "the best one" and len(feature.examples) == 5
    assert client.look_up(ONE) == feature and len(server.requests) == 1


@pytest.mark.parametrize(
    ("faults", "message"),
    [([404], "has no feature"), ([b"null"], "has no feature"), ([500] * 3, "answered 500")],
)
def test_look_up_names_its_failure(server, client, faults, message):
    server.faults = list(faults)
    with pytest.raises(UserError, match=message):
        client.look_up(ONE)
    assert client.look_up(ONE).explanations


def test_ids_and_links_are_read(server, client):
    for text in (
        " tiny/1-res/3\n",
        "https://www.neuronpedia.org/tiny/1-res/3?embed=true",
        "neuronpedia.org/tiny/1-res/3/#top",
        "https://neuronpedia.org/api/feature/tiny/1-res/3",
        client.link(ONE, embed=True),
    ):
        assert client.parse(text) == ONE
    for text in ("", "tiny/3", "tiny/1-res/-3", "tiny/../3", "https://x.invalid/tiny/1-res/3"):
        with pytest.raises(UserError, match="model/source/index"):
            client.parse(text)
    assert server.requests == []


def test_the_cache_never_unpickles(server):
    cache = open_cache("trial")
    cache[{"b": 1, "a": 2}] = {"text": ["é"]}
    assert cache[{"a": 2, "b": 1}] == {"text": ["é"]}
    with sqlite3.connect(cache_folder("trial") / "cache.db") as db:
        db.execute("UPDATE Cache SET mode = ?, value = ?", (MODE_PICKLE, pickle.dumps("planted")))
    assert cache.get({"a": 2, "b": 1}) is None


def test_a_search_gives_each_feature_once_and_is_not_repeated(server, client):
    found = client.search("  golden\nretrievers ", neuronpedia_server.SAES)
    unexplained = FeatureId("tiny/1-res", neuronpedia_server.UNEXPLAINED)
    assert found == {FeatureId("tiny/1-res", 5): "about golden retrievers", unexplained: ""}
    assert client.search("golden retrievers", neuronpedia_server.SAES) == found
    asked = {"modelId": "tiny", "layers": ["1-res", "2-res"], "query": "golden retrievers"}
    assert server.requests == [asked]
    server.faults += [429] * 3
    for query, why in (("a", "three characters"), ("another", "answered 429")):
        with pytest.raises(UserError, match=why):
            client.search(query, neuronpedia_server.SAES)


def test_any_field_but_the_id_may_be_null(server, client):
    whole = neuronpedia_server.feature(*ONE, scored=True)
    nulls = whole | dict.fromkeys(whole.keys() - {"modelId", "layer", "index"})
    inner = {
        "explanations": [None, {"description": None, "scores": None}],
        "pos_str": [None, "▁so"],
        "activations": [{"tokens": None, "values": None}, {"tokens": ["a"], "values": [None]}],
    }
    inner["explanations"].append({"description": "kept", "scores": [{"value": None}]})
    server.faults += [json.dumps(body).encode() for body in ([nulls], whole | inner)]
    found, problem = client.fetch([ONE])
    assert problem is None and not any(found[ONE].model_dump().values())
    feature = client.look_up(ONE)
    assert (feature.explanations, feature.promoted) == (["kept"], [" so"])
    assert [example.model_dump() for example in feature.examples] == [
        {"tokens": ["a"], "values": [0]}
    ]
