"""The SAE stages and their pages, against plain hooks and direct counts."""

import json
import shutil
from itertools import product

import browser
import duckdb
import neuronpedia_server
import numpy as np
import plain
import pytest
import torch

from reasonscope import store
from reasonscope.backend.engine import Engine
from reasonscope.backend.model import load_network, read_card
from reasonscope.backend.sae import sources as sae_sources
from reasonscope.backend.sae.sources import sae_for
from reasonscope.errors import UserError
from reasonscope.precompute.inside.explanations import explain, text_cosines
from reasonscope.precompute.pipeline import STAGES, run_study
from reasonscope.precompute.preview import preview
from reasonscope.precompute.runtime.stage import card_of
from reasonscope.precompute.sweep.replay import stored_replies
from reasonscope.study import published
from reasonscope.study.bias import Bias
from reasonscope.study.files import load_study
from reasonscope.study.sae import FeatureSettings, SaeSettings
from reasonscope.views import features as feature_views
from reasonscope.views import refinement

TASKS = ("deductive", "inductive", "abductive")


@pytest.fixture(scope="module")
def study(study_file):
    return load_study(study_file)


@pytest.fixture(scope="module")
def engine(talker):
    card = read_card(talker)
    return Engine(card, load_network(card, "cpu"), memory_gb=0.1)


@pytest.fixture(scope="module")
def sae(results, engine):
    return sae_sources.of_run(results, engine)


def encoded(engine, sae, reply):
    row = reply.row(engine.card)
    return sae.module.encode(
        plain.forward(engine.network, row, sae.info.layer)[1][len(row.prompt) :]
    )


@pytest.fixture(scope="module")
def means(study, results, engine, sae):
    """Mean activations of each task and setting, by transformers' own forward pass."""
    found = {}
    for task, setting in product(TASKS, published.SETTINGS):
        arm = {"unsteered": "unsteered", "naive": task}.get(setting, f"{task}/complementary")
        strength = results.value("SELECT strength FROM choices WHERE task=? AND arm=?", [task, arm])
        where = "(task, arm, strength, split, variant, sample) = (?, ?, ?, 'test', 'weak', 0)"
        replies = stored_replies(study, results, where, [task, arm, strength or 0])
        found[task, setting] = torch.cat([encoded(engine, sae, r) for r in replies]).mean(0).numpy()
    return found


def test_deltas_are_the_largest_changes_in_mean_activation(results, means):
    for task, (baseline, setting) in product(
        TASKS, [published.SETTINGS[:2], published.SETTINGS[1:]]
    ):
        change = means[task, setting] - means[task, baseline]
        sae = feature_views.sae_of(results, "features")
        vector = task if setting == "naive" else f"{task}/{setting}"
        table = feature_views.deltas(results, sae, task, vector).table
        ours = table["Change in mean activation"]
        np.testing.assert_allclose(ours, change[table["Feature"]], atol=1e-3)
        np.testing.assert_allclose(ours, np.sort(change)[::-1][np.r_[:10, -10:0]], atol=1e-3)


def test_coactivation_is_the_papers_formula_on_the_top_hundred(results, means):
    top = {", ".join(key): x * (x >= np.sort(x)[-100]) for key, x in means.items()}
    matrix = feature_views.coactivation(results).table
    assert list(zip(matrix["Setting"], matrix["Compared with"], strict=True)) == list(
        product(top, top)
    )
    for a, b, value, shared in matrix.itertuples(index=False):
        overlap = np.minimum(top[a], top[b])
        assert value == pytest.approx(2 * overlap.sum() / (top[a] + top[b]).sum(), abs=1e-3)
        assert len(feature_views.shared(results, a, b).table) == shared == (overlap > 0).sum()


def test_a_context_marks_the_token_at_which_the_feature_fires(study, results, engine, sae):
    contexts = results.rows("FROM feature_contexts ORDER BY hash(feature, reply_id) LIMIT 20")
    assert len(contexts) == 20
    for context in contexts:
        [reply] = stored_replies(study, results, "reply_id = ?", [context["reply_id"]])
        peak, at = encoded(engine, sae, reply)[:, context["feature"]].max(0)
        whole = engine.card.decode([*reply.row(engine.card).prompt, *reply.tokens])
        assert context["activation"] == pytest.approx(peak.item(), abs=1e-3)
        assert engine.card.decode(reply.tokens[: at + 1]).endswith(context["token"])
        assert context["before"] + context["token"] + context["after"] in whole


def test_neighbours_are_the_nearest_top_features_of_the_other_tasks(results, means, sae):
    unit = torch.nn.functional.normalize(sae.module.W_dec).numpy()
    rows = results.rows("FROM feature_neighbours WHERE measure = 'decoder'")
    assert {(row["task"], row["other_task"]) for row in rows} == {
        (a, b) for a, b in product(TASKS, TASKS) if a != b
    }
    for row in rows:
        mean = means[row["other_task"], "naive"]
        top = [feature for feature in np.argsort(-mean)[:100] if mean[feature]]
        assert row["neighbour"] == top[(unit[top] @ unit[row["feature"]]).argmax()]


def test_explanations_are_near_by_their_rare_words():
    texts = [f"terms related to {topic}" for topic in ("proofs", "food", "law", "art", "war")]
    near = text_cosines([*texts, "steps in proofs", ""])[0]
    assert near[1:].argmax() + 1 == 5 and near[6] == 0
    assert not text_cosines(["", ""]).any()


def test_every_variant_and_transfer_is_scored_on_the_same_items(study, results):
    def scores(task, arm):
        return results.column(
            """SELECT score FROM generations JOIN choices USING (task, arm, strength)
            JOIN items USING (task, item_id, split) WHERE (task, arm, split, variant, sample)
            = (?, ?, 'test', 'weak', 0) ORDER BY position LIMIT ?""",
            [task, arm, study.refine.items],
        )

    table = refinement.ablations(results).table
    # The paper's setting is one more, unless it is both the start and the one chosen.
    kept = "SELECT complementary_weight = 0.1 FROM weight_choice WHERE chosen AND position = 0"
    assert len(table) == (5 if results.value(kept) else 6) * 3
    assert [len(refinement.sensitivity(results, task)[0].table) for task in TASKS] == [9] * 3
    for row in table.to_dict("records"):
        own, full = (
            scores(row["Task"], arm) for arm in (row["Vector"], f"{row['Task']}/complementary")
        )
        assert row[refinement.CHANGE] == pytest.approx(np.mean(own) - np.mean(full))
    transfer = refinement.transfer(results).table
    vectors = [task + suffix for task in TASKS for suffix in ("", "/complementary")]
    assert list(zip(transfer["Vector"], transfer["Task"], strict=True)) == list(
        product(vectors, study.tasks)
    )


def test_the_stored_vectors_are_the_variants_that_they_are_named_for(results):
    vectors = {name: v.weights[1] for name, v in results.vectors().items() if 1 in v.weights}

    def cosine(variant):
        a, b, c = (vectors[f"{task}/{variant}"] for task in TASKS)
        return np.mean(
            [x @ y / np.linalg.norm(x) / np.linalg.norm(y) for x, y in ((a, b), (a, c), (b, c))]
        )

    order = ("neither", "grid-0.01-0.01", "grid-0.1-0.01", "grid-1.0-0.01")
    assert (np.diff([cosine(variant) for variant in order]) > 0).all()
    assert cosine("no-complementary") < cosine("no-subspace")
    sql = "SELECT avg(other_cosine) FROM refinements WHERE variant = 'complementary'"
    assert results.value(sql) == pytest.approx(cosine("complementary"), abs=1e-5)
    outside = results.column(
        """SELECT avg(outside) FROM refinements WHERE variant = 'grid'
        AND complementary_weight = 0.01 GROUP BY subspace_weight ORDER BY subspace_weight"""
    )
    assert len(outside) == 3 and (np.diff(outside) < 0).all()


def test_weights_stay_beside_the_results_and_a_file_cannot_name_others(
    study_run, engine, sae, tmp_path
):
    weights = study_run / store.FILES / sae.info.file
    assert weights.stat().st_size > 2 * 4 * sae.module.W_dec.numel()
    shutil.copy(study_run / store.FILE, tmp_path)
    (tmp_path / store.FILES).mkdir()
    shutil.copy(weights, tmp_path / "outside.safetensors")
    for name in (sae.info.name, "../outside"):
        with duckdb.connect(tmp_path / store.FILE) as con:
            con.execute("UPDATE saes SET name = ? WHERE role = 'features'", [name])
        with store.Results(tmp_path) as copied:
            assert sae_sources.of_run(copied, engine) is None


def test_a_wrong_sae_or_layer_is_named_before_any_work(study, tmp_path):
    for change, message in (
        ({"features": FeatureSettings(layer=4)}, "blocks end at 3"),
        ({"sae": SaeSettings(folder=tmp_path / "absent")}, "Cannot read the SAE"),
    ):
        with pytest.raises(UserError, match=message):
            run_study(study.model_copy(update=change), tmp_path / "run")
        assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("stage", ["sae", "bias-features"])
def test_a_download_comes_before_any_work_but_not_in_a_dry_run(study, tmp_path, monkeypatch, stage):
    """Gemma Scope's settings follow from its name, so only its weights need the network."""
    from sae_lens.loading import pretrained_sae_loaders

    def unreachable(*_, **__):
        raise OSError("no route to the hub")

    monkeypatch.setattr(pretrained_sae_loaders, "hf_hub_download", unreachable)
    monkeypatch.setitem(vars(card_of(study)), "d_model", 2304)
    sae = SaeSettings(
        release="gemma-scope-2b-pt-res-canonical", id="layer_{layer}/width_16k/canonical"
    )
    study = study.model_copy(update={"sae": sae, "bias": Bias()})
    preview(study)
    with pytest.raises(UserError, match=r"Cannot read the SAE gemma-scope.*no route to the hub"):
        run_study(study, tmp_path / "run", stage)
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def listed(study, study_run, sae, tmp_path_factory):
    """A run on folder SAEs. The one for features is on Neuronpedia, which is down the first time.
    The one for subspaces is that SAE with its decoder negated, so it does not fit.
    One more task gives no vector."""
    root = tmp_path_factory.mktemp("listed")
    for layer, sign in ((1, -1), (2, 1)):
        module = type(sae.module).from_dict(sae.module.cfg.to_dict())
        module.load_state_dict(sae.module.state_dict() | {"W_dec": sign * sae.module.W_dec})
        module.cfg.metadata.hook_name = f"blocks.{layer}.hook_resid_post"
        module.cfg.metadata.neuronpedia_id = f"tiny/{layer}-res"
        module.cfg.metadata.model_name = "someone/talk"
        module.save_model(root / f"sae-{layer}")
    unseen = {"unseen": study.tasks["abductive"].model_copy(update={"extract": False})}
    changed = study.model_copy(
        update={"sae": SaeSettings(folder=root / "sae-{layer}"), "tasks": study.tasks | unseen}
    )
    stages = STAGES[: [stage.name for stage in STAGES].index("features") + 1]
    shutil.copytree(study_run, root / "run")
    with neuronpedia_server.serve(sae.info.width) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("REASONSCOPE_NEURONPEDIA_URL", server.url)
        server.faults = [403, 403]  # the check before any work, and then the stage's
        run_study(changed, root / "run", stages=stages)
        (root / "unexplained").mkdir()
        shutil.copy(root / "run" / store.FILE, root / "unexplained")
        run_study(changed, root / "run", stages=stages)
    return root


def test_an_sae_that_does_not_fit_is_not_refined_on(listed):
    with store.Results(listed / "run") as run:
        assert run.value("SELECT max(explained_variance) FROM sae_fit WHERE role = 'subspace'") < 0
        assert not run.vectors(kind=["complementary", "variant"])
        assert run.value("SELECT count(*) FROM notes WHERE kind = 'sae_misfit'") == 3
        compared = run.rows("SELECT DISTINCT task, setting, baseline FROM feature_deltas")
        assert {tuple(row.values()) for row in compared} == {
            (task, "naive", "unsteered") for task in TASKS
        }
        assert "come from the base model, someone/talk" in feature_views.sentences(run)[0]


def test_explanations_that_failed_are_saved_by_the_next_run(listed):
    note = "SELECT message FROM notes WHERE kind = 'neuronpedia'"
    with store.Results(listed / "unexplained") as run:
        assert "answered 403" in run.value(note) and not run.rows("FROM feature_explanations")
    with store.Results(listed / "run") as run:
        assert run.value(note) is None
        features = run.column("SELECT DISTINCT feature FROM top_features WHERE feature <> 7")
        known = feature_views.meanings(run, feature_views.sae_of(run, "features")["name"], features)
        assert [known.label(i) for i in features] == [f"about tiny/2-res {i}" for i in features]
        other = feature_views.meanings(run, feature_views.sae_of(run, "subspace")["name"], features)
        assert not other.explained and not other.contexts
        measures = run.column("SELECT DISTINCT measure FROM feature_neighbours ORDER BY 1")
        assert measures == ["decoder", "explanation"]


@pytest.fixture
def server(monkeypatch, tmp_path, sae):
    with neuronpedia_server.serve(sae.info.width) as server:
        monkeypatch.setenv("REASONSCOPE_NEURONPEDIA_URL", server.url)
        monkeypatch.setenv("REASONSCOPE_CACHE", str(tmp_path))
        yield server


def text_of(app):
    assert not app.exception
    elements = (*app.subheader, *app.caption, *app.warning, *app.error, *app.info)
    return browser.plain(elements)


def press(app, label):
    return next(button for button in app.button if button.label.startswith(label)).click().run()


def test_the_page_asks_neuronpedia_only_on_request(listed, server, show):
    app = show("features", [listed / "unexplained"])
    assert "No explanation is at hand" in text_of(app) and server.requests == []
    server.faults = [403]
    assert "Neuronpedia answered 403" in text_of(press(app, "Fetch missing"))
    assert "about tiny/2-res" in text_of(press(app, "Fetch missing"))
    assert "about tiny/2-res" in text_of(show("features", [listed / "unexplained"]))
    assert len(server.requests) == 3


def test_an_sae_with_anothers_id_is_refused_and_never_explained(
    study, listed, server, show, tmp_path
):
    server.width //= 8
    changed = study.model_copy(update={"sae": SaeSettings(folder=listed / "sae-{layer}")})
    app = show("features", [listed / "unexplained"])
    assert "is another SAE's: it has fewer" in text_of(press(app, "Fetch missing"))
    for run in ("unexplained", "run"):  # the second holds explanations from before the check
        app = show("features", [listed / run])
        assert "is another SAE's" in text_of(app) and "about tiny" not in text_of(app)
        assert not app.get("link_button")

    with pytest.raises(UserError, match=r"fewer than this SAE's.*remove neuronpedia_id"):
        run_study(changed, tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    with store.Results(listed / "run") as run:
        output = explain(sae_for(run, "features"), [1, 2])
    assert list(output) == ["notes"] and "is another SAE's" in output["notes"][0]["message"]


def test_any_feature_can_be_looked_up_with_no_run(server, show, tmp_path):
    app = show("features", [tmp_path / "none"])
    for text, shown in (
        ("https://www.neuronpedia.org/tiny/1-res/5", "the best one"),
        ("tiny/1-res/5000", "has no feature tiny/1-res/5000"),
        ("five", "model/source/index"),
    ):
        app.text_input[0].set_value(text)
        assert shown in text_of(press(app, "Look up"))


def test_a_task_without_a_vector_receives_the_others(study, listed, show):
    with store.Results(listed / "run") as run:
        [exhibit] = refinement.unseen(run, refinement.transfer(run))
        task, table = "unseen", exhibit.table.set_index("Steering")
        for arm in ("unsteered", *TASKS):
            scores = run.column(
                """SELECT score FROM generations JOIN items USING (task, item_id, split)
                WHERE (task, arm, split, variant, sample) = (?, ?, 'test', 'weak', 0)
                ORDER BY position LIMIT ?""",
                [task, arm, study.refine.items],
            )
            shown = table.loc["naive", arm] if arm in TASKS else table.loc[arm].iloc[0]
            assert shown == pytest.approx(np.mean(scores))
    title = exhibit.title
    assert "unseen" in title and title in text_of(show("refinement", [listed / "run"]))


def test_a_change_of_strength_is_not_put_down_to_refinement(study_run, show, tmp_path):
    with store.connect(shutil.copy(study_run / store.FILE, tmp_path)) as con:
        con.execute("UPDATE choices SET strength = if(arm = 'inductive/complementary', -1, 1)")
    warning = "(inductive from +1 to −1), so not all"
    with store.Results(tmp_path) as run:
        assert warning in feature_views.sentences(run)[-1]
        assert not refinement.confound(run, "deductive")
    for vector, count in (("inductive", 1), ("inductive/complementary", 2)):
        app = show("features", [tmp_path], task="inductive", vector=vector)
        assert text_of(app).count(warning) == count


def test_a_column_of_meanings_is_shown_only_if_there_are_any(study_run, show):
    assert "Meaning" in show("features", [study_run], **{"open-related": "1"}).dataframe[0].value
    [table] = (each.value for each in show("mechanism", [study_run]).dataframe)
    assert "Feature" in table and "Meaning" not in table


def test_published_figures_are_marked_and_off_by_default(study_run, show):
    for page in ("refinement", "features"):
        assert published.NOTE not in text_of(show(page, [study_run]))
        assert published.NOTE in text_of(show(page, [study_run], published=published.LLAMA))


@pytest.mark.slow
def test_in_a_browser_a_cell_opens_its_features_and_explanations_stay_text(
    listed, server, dashboard
):
    markup = f"![x]({server.url}/a/b/1) <img src='{server.url}/a/b/2'>"
    hostile = neuronpedia_server.feature("tiny/1-res", 5, scored=True)
    hostile |= {"explanations": [{"description": markup}] * 2, "pos_str": [markup]}
    server.faults = [json.dumps(hostile).encode()]
    served = dashboard([listed / "run"], env={"REASONSCOPE_NEURONPEDIA_URL": server.url})
    page = served.visit("features")
    page.locator(".stVegaLiteChart").last.locator("g.mark-text.role-mark text").nth(1).click()
    browser.expect(
        page.get_by_text("shared by “deductive, unsteered” and “deductive, naive”")
    ).to_be_visible()

    browser.settle(page).get_by_text("Look up any Neuronpedia feature").click()
    page.get_by_label("Link or id").fill("tiny/1-res/5")
    page.get_by_role("button", name="Look up").click()
    browser.expect(page.get_by_role("heading", name="<img src=")).to_be_visible()
    assert len(server.requests) == 1
    with page.expect_request(f"{server.url}/tiny/1-res/5?embed=true"):
        browser.settle(page).get_by_text("Embed its page here").last.click()
