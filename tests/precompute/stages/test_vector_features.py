"""Features, heads and spans of contrasts and imports, against plain hooks and SAELens."""

import json

import browser
import numpy as np
import plain
import pytest
import torch

from reasonscope.backend.model import load_network, read_card
from reasonscope.backend.rows import Edit, Row, Span
from reasonscope.backend.sae import sources
from reasonscope.errors import UserError
from reasonscope.precompute.inside import saes
from reasonscope.precompute.pipeline import STAGES, run_study
from reasonscope.precompute.stages import features as stage
from reasonscope.store import Results
from reasonscope.study.files import load_study
from reasonscope.vectors import Vector
from reasonscope.views import features, heads, spans

pytestmark = pytest.mark.slow

PLANTED, OF_TONE = 5, 9
# The vectors act at different layers, on the residual stream and on heads, in every mode.
STUDY = """
model = {model!r}
layer = 0
strengths = [0.5]
max_new_tokens = 6
samples = 0
device = "cpu"
memory_gb = 0.1
[circuits]
patch_items = 2
span_items = 3
[tasks.said]
file = "items.jsonl"
gold = "gold"
options = ["Yes", "No"]
weak_prompt = "{{question}}"
[tasks.scored]
file = "items.jsonl"
gold = "gold"
options = ["Yes", "No"]
weak_prompt = "{{question}}"
readout = "likelihood"
prefill = "It is:"
[contrasts.tone]
positive = ["It is gloomy.", "All is lost.", "So gloomy, so grey."]
negative = ["It is sunny!", "All is well!", "So bright, so good!"]
layer = 1
tasks = ["said", "scored"]
[contrasts.iti]
positive = ["It is gloomy.", "All is lost.", "So gloomy, so grey."]
negative = ["It is sunny!", "All is well!", "So bright, so good!"]
method = "iti"
tasks = ["said", "scored"]
[vectors.clamped]
file = "planted.safetensors"
mode = "clamp"
steer_from = "generated"
strengths = [1]
[vectors.planted]
file = "planted.safetensors"
strengths = [1]
[vectors.removed]
file = "planted.safetensors"
mode = "ablate"
steer_from = "prompt"
[vectors.head]
file = "head.safetensors"
strengths = [1]
"""
VECTORS = ("clamped", "head", "iti", "planted", "removed", "tone")
ARMS = [(task, vector) for task in ("said", "scored") for vector in VECTORS]
INSIDE = [s for s in STAGES if s.name not in ("controls", "verdicts")]


@pytest.fixture(scope="module")
def card(talker):
    return read_card(talker)


@pytest.fixture(scope="module")
def network(card):
    return load_network(card, "cpu")


@pytest.fixture(scope="module")
def home(tmp_path_factory, card):
    home, draw = tmp_path_factory.mktemp("vector-features"), np.random.default_rng(0)
    rows = [{"question": f"Is {n} odd?", "gold": ["No", "Yes"][n % 2]} for n in range(24)]
    (home / "items.jsonl").write_text("\n".join(map(json.dumps, rows)))
    direction = draw.normal(size=card.d_model)
    Vector({0: 0.1 * direction, 1: 0.5 * direction}).save(home / "planted.safetensors")
    on_head = draw.normal(size=card.heads[0][1])
    Vector({0: on_head}, site="z", head=1).save(home / "head.safetensors")
    return home


def run(home, card, more="", stages=INSIDE, only=None):
    (home / "study.toml").write_text(STUDY.format(model=card.name) + more)
    run_study(load_study(home / "study.toml"), home / "run", only, stages)
    return Results(home / "run")


@pytest.fixture(scope="module")
def sae(home, card):
    """An SAE with one feature along the imported vector, and one along the contrast."""
    from sae_lens import StandardSAE, StandardSAEConfig

    with run(home, card, only="sweep") as swept:
        vectors = swept.vectors()
    weights = torch.randn(64, card.d_model, generator=torch.Generator().manual_seed(0))
    for feature, name in ((PLANTED, "planted"), (OF_TONE, "tone")):
        weights[feature] = torch.from_numpy(vectors[name].weights[1])
    sae = StandardSAE(StandardSAEConfig(d_in=card.d_model, d_sae=64)).requires_grad_(False)
    sae.W_dec.copy_(torch.nn.functional.normalize(weights))
    sae.W_enc.copy_(sae.W_dec.T)
    sae.b_enc.fill_(10)
    sae.save_model(home / "sae")
    return sae


OWN_SAE = '[sae]\nfolder = "sae"\nmin_explained_variance = -1e9\n'


def hooked_mean(results, card, network, sae, task, arm):
    """Each feature's mean at block 2, from the stored tokens and hand-built edits."""
    vector, scored = results.vectors().get(arm), task == "scored"
    start = -(2**30) if arm == "removed" else -scored
    strength = results.value("SELECT strength FROM choices WHERE task = ? AND arm = ?", [task, arm])
    edits = [
        Edit((vector.site, layer), torch.from_numpy(value), op, Span(start), vector.head)
        for layer, value in (vector.at(strength) if vector else {}).items()
        for op in (["ablate", "add"] if vector.mode == "clamp" else [vector.mode])
    ]
    replies = results.rows(
        """SELECT tokens, item FROM replies JOIN items USING (task, item_id, split)
        WHERE (task, arm, strength, split, variant) = (?, ?, ?, 'test', 'weak')""",
        [task, *(("unsteered", 0) if scored or not vector else (arm, strength))],
    )
    found = []
    for reply in replies:
        prompt = card.prompt(json.loads(reply["item"])["weak"])
        # The chat template puts a space between "assistant:" and a reply.
        row = Row([*prompt, *card.encode(" ") * scored], reply["tokens"], edits=edits)
        found.append(sae.encode(plain.forward(network, row, 2)[1][len(row.prompt) - scored :]))
    return torch.cat(found).mean(0).numpy()


def test_every_vector_has_the_features_that_plain_hooks_give(home, card, network, sae):
    with run(home, card, OWN_SAE) as results:
        assert results.rows("SELECT role, layer FROM saes") == [{"role": "features", "layer": 2}]
        assert not results.rows("FROM top_features") and not results.rows("FROM feature_deltas")
        assert spans.judged(results) == ARMS
        for task, arm in ARMS:
            before, after = (
                hooked_mean(results, card, network, sae, task, each) for each in ("unsteered", arm)
            )
            used = features.sae_for_vector(results, task, arm)
            table = features.deltas(results, used, task, arm).table
            np.testing.assert_allclose(table["Before"], before[table["Feature"]], atol=1e-3)
            np.testing.assert_allclose(table["After"], after[table["Feature"]], atol=1e-3)
            assert table["Feature"][0] == (after - before).argmax()
            if planted := {"planted": PLANTED, "tone": OF_TONE}.get(arm):
                assert table["Feature"][0] == planted


def test_heads_and_spans_cover_every_vector_and_equal_plain_hooks(home, card, network, sae):
    with run(home, card, OWN_SAE) as results:
        for table in ("head_grids", "spans"):
            assert spans.vectors(results, table) == spans.vectors(results)
        [reply] = results.rows(
            """FROM patched_replies JOIN (SELECT reply_id, tokens FROM replies) USING (reply_id)
            JOIN (SELECT reply_id, shifts FROM spans) USING (reply_id)
            JOIN items USING (task, item_id) WHERE (task, arm) = ('scored', 'planted') LIMIT 1"""
        )
        values = results.vectors()["planted"].weights
    item = json.loads(reply["item"])
    prompt = [*card.prompt(item["weak"]), *card.encode(" ")]
    edits = [Edit(("resid", n), torch.from_numpy(v), at=Span(-1)) for n, v in values.items()]

    def change(tokens):
        steered, bare = (
            plain.forward(network, Row(prompt, tokens, edits=each))[0].log_softmax(-1)
            for each in (edits, ())
        )
        return (steered - bare)[len(prompt) - 1 :]

    tokens = reply["tokens"]
    shifts = change(tokens)[range(len(tokens)), tokens]
    np.testing.assert_allclose(reply["shifts"], shifts, atol=2e-3)
    moved = change(card.encode("It is: "))[-1]
    lead = moved[card.encode("Y")[0]] - moved[card.encode("N")[0]]
    right = lead if item["gold"] == "Yes" else -lead
    assert reply["no_steering"] == pytest.approx(-right.item(), abs=1e-3)


def test_one_sae_is_trained_without_pairs_and_a_failure_is_told_and_retried(
    home, card, monkeypatch
):
    def fails(*_):
        raise UserError("No room for an SAE.")

    small = "[sae]\nactive = 16\nmin_explained_variance = -1e9\n"
    with monkeypatch.context() as patch:
        patch.setattr(saes, "train_saes", fails)
        with run(home, card, small) as results:
            assert results.column("SELECT DISTINCT state FROM stages") == ["done"]
            lines = features.sentences(results)
            assert len(lines) == len(ARMS) and all("No room for an SAE." in s for s in lines)
    with run(home, card, small) as results:
        assert results.rows("SELECT origin, layer FROM saes") == [{"origin": "trained", "layer": 2}]
        assert spans.vectors(results, "feature_changes") == spans.vectors(results)


@pytest.mark.parametrize(
    ("more", "lacking", "reason"),
    [
        (OWN_SAE + "[features]\nlayer = 0\n", 8, "acts above features.layer"),
        ('[sae]\nfolder = "sae"\n', 12, "under the 25% required"),
        ('[sae]\nfolder = "absent"\n', 12, "Cannot read the SAE"),
    ],
    ids=["below", "misfit", "absent"],
)
def test_the_report_and_a_link_say_why_a_vector_has_none(
    home, card, sae, show, more, lacking, reason
):
    with run(home, card, more) as results:
        assert sum(reason in line for line in features.sentences(results)) == lacking
    app = show("features", [home / "run"], task="scored", vector="tone")
    assert reason in browser.plain(app.info)


def test_a_vector_without_replies_is_named_under_heads_and_spans(altered, show):
    folder = altered(
        "mute",
        """DELETE FROM spans WHERE arm = 'tone'; DELETE FROM patched_replies WHERE arm = 'tone';
        UPDATE scores SET answer = NULL FROM replies r
        WHERE r.reply_id = scores.reply_id AND arm = 'tone'""",
    )
    for view, page, reason in ((heads, "heads", "gives an answer"), (spans, "spans", "are empty")):
        app = show(page, [folder], task="deductive", vector="tone")
        assert reason in browser.plain(app.info)
        with Results(folder) as results:
            assert any(s.startswith("tone") and reason in s for s in view.sentences(results))


def test_a_vector_above_the_tasks_sae_gets_one_of_its_own(home, card, sae):
    Vector({3: np.ones(card.d_model)}).save(home / "last.safetensors")
    more = """[vectors.last]\nfile = "last.safetensors"\nstrengths = [1]\ntasks = ["said"]
    [tasks.own]\npuzzles = "deductive"\ntrain = 24\ndev = 4\ntest = 4
    [extraction]\nsamples = 3\nmin_pairs = 2\nsteps = 5\n"""
    with run(home, card, more + OWN_SAE.replace('folder = "sae"', "epochs = 1")) as results:
        layers = results.rows(
            "SELECT DISTINCT arm, layer FROM feature_changes JOIN saes ON name = sae"
        )
        expected = dict.fromkeys(["own", *VECTORS], 1) | {"last": 3}
        assert {row["arm"]: row["layer"] for row in layers} == expected
        assert results.column("SELECT DISTINCT setting FROM feature_deltas") == ["naive"]


def test_the_sae_follows_the_layer_that_dev_chose(home, card, sae):
    Vector(dict.fromkeys([2, 3], np.ones(card.d_model))).save(home / "two.safetensors")
    more = '[vectors.two]\nfile = "two.safetensors"\nlayer = [2, 3]\nstrengths = [1]\n'
    with run(home, card, OWN_SAE + more) as results:
        assert results.column("SELECT layer FROM saes") == [3]
        for table in ("feature_changes", "patched_replies", "spans"):
            assert "two" in spans.vectors(results, table)["scored"]
            assert spans.vectors(results, table) == spans.vectors(results)


def test_the_dry_run_says_what_an_sae_costs(home, card, monkeypatch):
    def said(more=""):
        (home / "dry.toml").write_text(STUDY.format(model=card.name) + more)
        return " ".join(stage.preview(load_study(home / "dry.toml")))

    assert "is trained" in said() and not said("[features]\nenabled = false\n")
    release = ("gemma-scope-2b-pt-res-canonical", "layer_{layer}/width_16k/canonical")
    monkeypatch.setitem(sources.PUBLISHED, "talker", release)
    monkeypatch.setitem(vars(stage.card_of(load_study(home / "dry.toml"))), "d_model", 2304)
    assert f"downloaded from {release[0]} (up to 302.0 MB)" in said()
