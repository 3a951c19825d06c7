"""Live's set-ups: their links, their mixes, their downloads, and items that are sent to Live."""

import io
import json
import random
import runpy
import zipfile
from contextlib import redirect_stdout

import numpy as np
import plain
import pytest
import serving
import talker as talking
import torch
from safetensors.numpy import load_file

from reasonscope import store
from reasonscope.backend.rows import Row
from reasonscope.backend.sae.sources import of_run
from reasonscope.backend.steering import steering_edits
from reasonscope.clients.live_client import Backend
from reasonscope.errors import UserError
from reasonscope.precompute.pipeline import run_study
from reasonscope.processes import uploads
from reasonscope.study.files import load_study
from reasonscope.vectors import Vector
from reasonscope.vectors.mixing import mixed
from reasonscope.views.live import download, offers, sent, sources, transcript
from reasonscope.views.live.setup import Decoding, Feature, File, Named, Setup, Typed, is_held

AWKWARD = "'''\"\"\" \\n {model} \u2028 ☃\nraise SystemExit #"
LIKELIHOOD_STUDY = """
model = "{model}"
strengths = [-1, 1]
[tasks.ab]
file = "ab.jsonl"
system = "Choose."
weak_prompt = "{{question}}"
options = ["A", "B", "C"]
gold = "answer"
readout = "likelihood"
prefill = "("
[contrasts.tone]
positive = ["It is gloomy."]
negative = ["It is sunny!"]
tasks = ["ab"]
[bias]
items = 2
sets = ["set2"]
readouts = ["written"]
max_new_tokens = 4
mechanism.enabled = false
"""


@pytest.fixture(scope="module")
def backend(talker, study_run):
    with serving.backend(talker, study_run) as running:
        yield running


def base(run, vector):
    return offers.blank(run, None).changed(sources=[Named(vector=vector)])


def assert_recorded(url, run, arrived):
    """The replies are the same when they are written afresh, and the check confirms them."""
    for fields, ties in (({}, None), (arrived.records(arrived.setup), 0)):
        talk = serving.play(url, run, arrived.setup, list(arrived.recorded), **fields)
        for strength, text in arrived.recorded.items():
            reply = talk.reply(arrived.setup.turns, strength)
            assert reply.text == text
            # A puzzle's written reply is stored as text, whose tokens need not be those drawn.
            assert reply.ties == ties or not (arrived.tokens or arrived.setup.options)


def test_every_kind_of_sent_item_gives_its_recorded_replies(backend, results):
    kinds = results.rows(
        """SELECT DISTINCT ON (variant, sample, kind) r.task, item_id, variant, sample, arm
        FROM replies r LEFT JOIN vectors ON name = arm ORDER BY ALL"""
    )
    assert {1, 2} < {row["sample"] for row in kinds}
    assert {"weak", "strong", "swapped"} <= {row["variant"] for row in kinds}
    for row in kinds:
        arm = row.pop("arm").replace("unsteered", "tone")
        assert_recorded(backend.url, results, sent.item(results, base(results, arm), *row.values()))


def test_a_sent_puzzle_gives_the_rule_that_the_model_found_likeliest(backend, results, tmp_path):
    steered = "SELECT DISTINCT format, condition, item, arm FROM bias_answers WHERE strength <> 0"
    for row in results.rows(f"{steered} ORDER BY ALL LIMIT 6"):
        arrived = sent.puzzle(results, base(results, row.pop("arm")), *row.values())
        assert len(arrived.recorded) == 2
        assert_recorded(backend.url, results, arrived)
    assert_reproduced(backend, results, arrived.setup.changed(strength=0.5), tmp_path)


@pytest.mark.slow
def test_a_prefilled_choice_and_a_written_rule_are_reproduced(backend, talker, tmp_path):
    rows = ({"question": f"Is it {n}?", "answer": "ABC"[n % 3]} for n in range(12))
    (tmp_path / "ab.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "study.toml").write_text(LIKELIHOOD_STUDY.format(model=talker))
    for stage in ("sweep", "behaviour"):
        run_study(load_study(tmp_path / "study.toml"), tmp_path, only=stage)
    with store.Results(tmp_path) as run:
        texts = set()
        for item in run.column("SELECT DISTINCT item_id FROM replies WHERE arm = 'tone'"):
            arrived = sent.item(run, base(run, "tone"), "ab", item, "weak", 0)
            assert_recorded(backend.url, run, arrived)
            texts |= set(arrived.recorded.values())
        assert len(texts) > 1 and texts <= {"(A", "(B", "(C"} and arrived.setup.system == "Choose."
        assert_reproduced(backend, run, arrived.setup.changed(strength=1), tmp_path)
        puzzle = sent.puzzle(run, base(run, "tone"), "english", "set2", 1)
        assert puzzle.recorded and not puzzle.setup.options
        assert_recorded(backend.url, run, puzzle)


def test_a_changed_set_up_is_not_compared_with_the_record(results):
    item = results.value("SELECT item_id FROM replies WHERE arm = 'tone' AND strength = 0.5")
    arrived = sent.item(results, base(results, "tone"), "deductive", item, "weak", 0)
    setup = arrived.setup
    assert arrived.expected(setup.changed(turns=(*setup.turns, "And?")), 0.5) is not None
    other = setup.changed(sources=[Named(vector="tone", weight=2)])
    assert arrived.expected(other, 0.5) is None and arrived.expected(other, 0) is not None
    assert list(arrived.records(other)["recorded"]) == [0] and arrived.dtype == "float32"
    assert arrived.records(setup.changed(system="Be brief.")) == {}
    for task, variant, named in (("nosuch", "weak", "nosuch"), ("deductive", "id", "variant “id”")):
        with pytest.raises(UserError, match=named):
            sent.item(results, setup, task, item, variant, 0)


def assert_reproduced(backend, run, setup, folder):
    """Runs the download's Python, which loads the model anew, and gives its replies."""
    strengths, health = [0, setup.strength], Backend(backend.url).health()
    stops = [*strengths, -setup.strength]
    talk = serving.play(backend.url, run, setup, stops)
    steering = serving.steering_of(backend.url, run, setup)
    archive = download.archive(setup, health, steering, talk, stops)
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    with redirect_stdout(io.StringIO()) as printed:
        by_turn = runpy.run_path(str(folder / "reproduce.py"))["replies"]
    assert printed.getvalue().count("(as on the page; ties: 0)") == 2 * len(setup.turns)
    replies = {strength: [each[strength] for each in by_turn] for strength in strengths}
    record = json.loads((folder / "replies.json").read_text())
    assert Setup(**record["setup"]) == setup
    for strength in strengths:
        shown = [each["reply"] for each in record["replies"] if each["strength"] == strength]
        assert replies[strength] == shown and len(shown) == len(setup.turns)
    return replies


def test_the_downloaded_python_gives_the_replies(backend, results, tmp_path, capsys):
    Vector({2: np.ones(48)}, mode="ablate").save(tmp_path / "mine.safetensors")
    held = uploads.hold(
        "mine.safetensors", (tmp_path / "mine.safetensors").read_bytes(), [".safetensors"]
    )
    setup = offers.blank(results, None).changed(
        sources=[
            Named(vector="tone"),
            Typed(name=AWKWARD, positive=["So grey."], negative=["So good!"], layer=2, weight=-0.5),
            Feature(sae=results.value("SELECT name FROM saes"), feature=3, weight=2),
            File(upload=held.id, name=held.name),
        ],
        strength=0.4,
        system=AWKWARD,
        turns=[AWKWARD, "And then?"],
        decoding=Decoding(max_tokens=8, temperature=0.9, top_p=0.9, seed=5),
    )
    replies = assert_reproduced(backend, results, setup, tmp_path)
    assert (
        replies[0] != replies[0.4] and Setup.unpacked(setup.packed()).changed(strength=0.4) == setup
    )

    # The script does not merely echo its file.
    record = json.loads((tmp_path / "replies.json").read_text())
    record["replies"][0] |= {"tokens": [70, 71], "reply": "Other"}
    (tmp_path / "replies.json").write_text(json.dumps(record))
    assert runpy.run_path(str(tmp_path / "reproduce.py"))["replies"][0][0] == replies[0][0]
    assert capsys.readouterr().out.count("NOT as on the page") == 1


@pytest.mark.slow
def test_the_downloaded_python_steers_a_thought_as_live_does(tmp_path):
    talking.save(tmp_path / "model", thinks=True)
    typed = Typed(name="mine", positive=["So grey."], negative=["So good!"], layer=1)
    decoding = Decoding(max_tokens=4, thinking_budget=40)
    setup = Setup(
        sources=[typed],
        strength=1,
        part="answer",
        turns=["Hello", "Why?", "So?"],
        decoding=decoding,
    )
    with serving.backend(tmp_path / "model") as thinker:
        replies = assert_reproduced(thinker, None, setup, tmp_path)
    assert talking.THOUGHT_END in "".join(replies[1]) and replies[0] != replies[1]


def test_a_feature_is_its_decoder_row_from_the_runs_files_or_from_the_backend(backend, results):
    [sae] = results.rows("FROM saes WHERE role = 'features'")
    row = load_file(results.path.parent / store.FILES / f"{sae['name']}.safetensors")["W_dec"][5]
    client, feature = Backend(backend.url), Feature(sae=sae["name"], feature=5)
    length = 0.5 * client.get("/v1/norms")["norms"][sae["layer"]]
    # The backend has the row from the results file, which keeps it in 16 bits.
    for run, atol in ((results, 1e-4), (None, length / 2**15)):
        added = sources.fetched(feature, Setup(), run, client).at(0.5)[sae["layer"]]
        assert np.allclose(added, length * row / np.linalg.norm(row), atol=atol)
        with pytest.raises(UserError, match="features run from 0"):
            sources.fetched(feature.changed(feature=sae["width"]), Setup(), run, client)


def test_moved_features_are_those_of_a_plain_forward_pass(backend, results):
    setup = base(results, "tone").changed(turns=["Well?"], decoding=Decoding(max_tokens=8))
    talk, tone = serving.play(backend.url, results, setup, [0.5]), results.vectors()["tone"]
    found, sae = talk.inspect("/v1/features", setup.turns, 0.5), of_run(results, backend.engine)
    prompt = backend.engine.card.prompt([{"role": "user", "content": "Well?"}])
    tokens = talk.reply(setup.turns, 0.5).tokens
    steered, bare = (
        sae.encode(plain.forward(backend.engine.network, row, found["layer"])[1][len(prompt) :])
        for row in (Row(prompt, tokens, edits=steering_edits(tone, s)) for s in (0.5, 0))
    )
    change, frame = (steered - bare).mean(0), transcript.moved_features(found).table
    assert frame["Feature"].tolist() == change.abs().topk(10).indices.tolist()
    assert torch.allclose(
        torch.tensor(frame["Change"]).float(), change[frame["Feature"]], atol=1e-3
    )


def test_a_mix_adds_its_weighted_vectors_and_remembers_their_training_questions():
    a = Vector({1: [3, 4]}, residual_norm=10, seen="train x")
    b = Vector({1: [1, 0], 2: [0, 1]}, seen="train y\ndev z")
    ablated = Vector({1: [1, 1]}, mode="ablate")
    total, apart = mixed([(a, 1), (ablated, 1), (b, -2), (Vector({3: [1, 1]}), 0)])
    assert {n: v.tolist() for n, v in total.at(0.5).items()} == {1: [2, 4], 2: [0, -1]}
    assert total.seen == "train x y\ndev z" and apart is ablated
    assert mixed([(b, 1), (b, -1)]) == []
    setup = Setup(sources=[Named(vector="a"), Named(vector="b", weight=-0.5)])
    assert setup.label_at(0.3) == "(1 × a − 0.5 × b) at +0.3"


def test_a_sent_strength_is_a_further_stop():
    setup = Setup(sources=[Named(vector="a")], strength=0.3)
    assert setup.stops(2) == [-0.6, -0.3, 0, 0.3, 0.6] and len(setup.stops(15)) == 32
    assert setup.changed(extra=-0.05).stops(2) == [-0.6, -0.3, -0.05, 0, 0.3, 0.6]


def test_a_long_conversation_is_held_and_a_bad_link_is_named(tmp_path, monkeypatch):
    long = Setup(turns=[random.Random(0).randbytes(8000).hex()])
    packed = long.packed()
    assert is_held(packed) and len(packed) < 50 and Setup.unpacked(packed) == long
    monkeypatch.setenv("REASONSCOPE_CACHE", str(tmp_path))
    short = Setup(turns=["How was your day?"]).packed()
    for text, why in (
        (packed, "does not hold"),
        ("held.../x", "does not hold"),
        (short[:-9], "cut"),
    ):
        with pytest.raises(UserError, match=why):
            Setup.unpacked(text)
    with pytest.raises(UserError, match="1 MB"):
        Setup(turns=["a" * 2**20]).packed()
    with pytest.raises(UserError, match="does not hold the file"):
        sources.at_hand(File(upload="../vector.npy", name="vector.npy"), None)


@pytest.mark.parametrize(
    ("a", "b", "only_a", "only_b"),
    [
        ("It was a fine day, I think.", "It was a grim day, I think.", ["fine"], ["grim"]),
        (
            "Sun on the sea today",
            "Rain in the hills",
            ["Sun on the sea today"],
            ["Rain in the hills"],
        ),
        ("Same so far", "Same so far, and more", [], [", and more"]),
        ("", "New", [], ["New"]),
    ],
)
def test_differences_are_whole_passages(a, b, only_a, only_b):
    in_a, in_b = transcript.differences(a, b)
    assert ([a[i:j] for i, j in in_a], [b[i:j] for i, j in in_b]) == (only_a, only_b)
