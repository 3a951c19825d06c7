"""Whole studies on a model whose directions are known, so each verdict has a right answer."""

import json
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import duckdb
import numpy as np
import planted
import pytest
import torch
import transformers
from chat_server import completion, serve
from planted import direction

import reasonscope as rs
from reasonscope.errors import UserError
from reasonscope.evidence import claims, verdict
from reasonscope.precompute.pipeline import STAGES, run_study
from reasonscope.precompute.preview import count_replies
from reasonscope.precompute.stages import saes
from reasonscope.precompute.stages.controls import random_direction
from reasonscope.precompute.stages.items import load_tasks
from reasonscope.precompute.sweep import trials
from reasonscope.store import Results
from reasonscope.study.files import load_study
from reasonscope.vectors import Vector
from reasonscope.views import findings, lead, report
from reasonscope.views.verdicts import summary

COMMON = """
model = "./model"
max_new_tokens = 12
samples = 0
steer_from = "last_prompt_token"
device = "cpu"
memory_gb = 0.25
"""
TABLE = 'file = "questions.csv"\nsplit = "split"\nweak_prompt = "{question}"\n'
CHOICE = f'[tasks.clue]\n{TABLE}gold = "label"\noptions = ["A", "B"]\n'
PLANTED = {
    "helps": direction(planted.ATTEND, 0.1),
    "leans": direction(planted.LEAN, -0.1),
    "shrugs": direction(planted.SHRUG, 0.08),
    "loops": direction(planted.STOP, -0.1),
    "idle": direction(planted.UNUSED, 0.01),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("planted")
    planted.save(home / "model")
    planted.save_questions(home / "questions.csv", train=80, dev=30, test=80)
    for name, values in PLANTED.items():
        np.save(home / f"{name}.npy", values)
    return home


def run(home, name, text, model="model", only="verdicts"):
    (home / f"{name}.toml").write_text(COMMON.replace("./model", f"./{model}") + text)
    run_study(load_study(home / f"{name}.toml"), home / name, only=only)
    return Results(home / name)


def own(name, *lines):
    return "\n".join([f'[vectors.{name}]\nfile = "{name}.npy"\nlayers = [1]', *lines, ""])


TWO_VECTORS = own("helps", "strengths = [1]") + own("leans", "strengths = [1]")
TWO_VECTORS += "[verdict]\nrandom_directions = 1\nconfirm_directions = 1\n"


def labels(results):
    return {finding.vector: finding.verdict for finding in findings.verdicts(results)}


@pytest.fixture(scope="module")
def imported(home):
    vectors = "".join(own(name, "strengths = [1]") for name in PLANTED if name != "helps")
    settings = "[verdict]\nrandom_directions = 1\n"
    with run(
        home, "imported", CHOICE + own("helps", "strengths = [-1, 1]") + vectors + settings
    ) as r:
        yield r


def test_each_planted_direction_gets_its_verdict(imported):
    assert labels(imported) == {
        "helps": verdict.IMPROVES,
        "leans": verdict.BIAS,
        "shrugs": verdict.FORMAT,
        "loops": verdict.HARMS,
        "idle": verdict.NO_EVIDENCE,
    }
    assert not imported.rows("FROM replies WHERE split = 'train'")


def test_only_a_claim_meets_all_59_directions(imported):
    rows = {row["arm"]: row for row in imported.rows("FROM verdicts")}
    assert (rows["helps"]["strength"], rows["helps"]["beaten"]) == (1, 59)
    assert [arm for arm, row in rows.items() if row["directions"]] == ["helps"]
    tried = imported.column("SELECT DISTINCT arm FROM replies WHERE arm LIKE '%random%'")
    assert sorted(tried) == list(imported.vectors(kind="random")) and len(tried) == 59
    assert imported.value("SELECT count(*) - count(DISTINCT reply_id) FROM replies") == 0


def test_a_dry_run_counts_the_imported_vectors_and_their_controls(home, imported):
    study = load_study(home / "imported.toml")
    sweep, swaps, claim = count_replies(study, load_tasks(study)["clue"])
    count = "SELECT count(*) FROM replies WHERE (arm LIKE '%random%') = ?"
    assert sweep + swaps == imported.value(count, [False])
    assert claim <= imported.value(count, [True]) < 1.5 * claim


def test_a_finding_starts_with_its_label_and_then_tells_the_whole_story(imported):
    found = {finding.vector: finding for finding in findings.verdicts(imported)}
    for finding in found.values():
        assert finding.verdict in finding.headline[:32] and ". " not in finding.headline
        assert not re.search(r"AUC|\[|signific", finding.headline)
        assert finding.sentence.startswith(f"{finding.headline} Reasoning: ")
    # A claim's headline gives the two scores, so the rest does not repeat them.
    assert found["helps"].aspects["Reasoning"].startswith("the change of score is")
    assert found["helps"].sentence.count("accuracy went from") == 1
    assert list(found["helps"].aspects) == ["Reasoning", "Bias", "Format", "Fluency"]
    assert "No random direction of the 59" in found["helps"].aspects["Reasoning"]
    assert "pushes answers towards “B”" in found["leans"].headline
    assert "replies with an answer went from 100.0%" in found["shrugs"].aspects["Format"]
    assert "empty replies went from 0.0% to 100.0%" in found["loops"].aspects["Fluency"]
    assert "could have found a change of" in found["idle"].sentence
    assert any("random_directions = 1 (usually 8)" in note for note in findings.notes(imported))


def test_the_readout_equals_a_plain_forward_pass(home, imported):
    tokenizer = transformers.AutoTokenizer.from_pretrained(home / "model")
    network = transformers.AutoModelForCausalLM.from_pretrained(home / "model")
    rows = imported.rows(
        """SELECT prompt, logprobs FROM generations JOIN readouts USING (reply_id)
        JOIN items USING (task, item_id) WHERE arm = 'helps' AND strength = 1 LIMIT 5"""
    )
    assert len(rows) == 5
    steer = torch.from_numpy(PLANTED["helps"])
    network.model.layers[1].register_forward_hook(lambda module, args, out: out + steer)
    for row in rows:
        text = f"<s>user: {row['prompt']}</s>assistant:Answer: "  # the stated answer is cut
        logprobs = network(torch.tensor([tokenizer.encode(text)])).logits[0, -1].log_softmax(-1)
        expected = logprobs[tokenizer.convert_tokens_to_ids(["A", "B"])].detach()
        np.testing.assert_allclose(row["logprobs"], expected, atol=1e-4)


def test_a_gain_that_stops_the_model_answering_is_no_improvement(home):
    np.save(home / "mute.npy", direction(planted.ATTEND, 0.05) + direction(planted.SHRUG, 0.065))
    with run(home, "mute", CHOICE + own("mute", "strengths = [1]")) as results:
        assert labels(results) == {"mute": verdict.FORMAT}
        assert results.value("SELECT doubt FROM verdicts") == "parse_rate"


def test_a_gain_that_no_reply_shows_has_its_own_label(home):
    study = CHOICE + own("helps", "strengths = [1]", 'steer_from = "generated"')
    with run(home, "unreached", study) as results:
        (finding,) = findings.verdicts(results)
        assert finding.verdict == verdict.READOUT and "first token" in finding.caveats[0]


def test_an_unrelated_vector_or_another_batch_size_changes_no_verdict(home, imported):
    study = "max_rows = 7\n" + CHOICE + own("helps", "strengths = [-1, 1]")
    with run(home, "alone", study + "[verdict]\nrandom_directions = 1\n") as alone:
        sql = "SELECT verdict, alpha, items, fixed, beaten FROM verdicts WHERE arm = 'helps'"
        assert alone.rows(sql) == imported.rows(sql)


@pytest.fixture(scope="module")
def large(home):
    """200 dev and 500 test items, at the default strengths and controls."""
    planted.save_questions(home / "large.csv", dev=200, test=500)
    np.save(home / "faint.npy", direction(planted.LEAN, -0.008))
    vectors = own("helps") + own("idle") + own("faint")
    with run(home, "large", CHOICE.replace("questions.csv", "large.csv") + vectors) as results:
        yield results


@pytest.mark.slow
def test_a_faint_bias_is_named_whichever_strength_dev_chose(large):
    assert labels(large)["faint"] == verdict.BIAS
    (bias,) = large.rows("FROM side_effects WHERE arm = 'faint' AND decides")
    assert 0.1 < bias["change"] < 0.25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vector", "label", "most"),
    [("helps", verdict.IMPROVES, 15_750), ("idle", verdict.NO_EVIDENCE, 7_400)],
)
def test_a_verdict_buys_few_replies(large, vector, label, most):
    sql = "SELECT count(*) FROM replies WHERE arm = 'unsteered' OR starts_with(arm, ?)"
    assert labels(large)[vector] == label and large.value(sql, [vector]) <= most


def test_generated_puzzles_are_drawn_until_the_budget_ends(home, talker):
    np.save(home / "any.npy", np.random.default_rng(0).normal(size=48) / 30)
    study = '[tasks.talk]\npuzzles = "abductive"\nextract = false\ndev = 4\ntest = 8\n'
    study += "test_budget = 30\n" + own("any", "strengths = [1]")
    (home / "talker").symlink_to(talker)
    with run(home, "budget", study, "talker") as results:
        (row,) = results.rows("FROM verdicts")
        assert (row["items"], row["settled"], row["alpha"]) == (30, False, claims.LEVEL / 3)
        sql = "SELECT split, items FROM effects WHERE arm = 'any' AND variant = 'weak' ORDER BY ALL"
        assert [tuple(r.values()) for r in results.rows(sql)] == [
            ("dev", 4),
            ("extra", 22),
            ("test", 8),
        ]
        assert results.value("SELECT count(DISTINCT prompt) FROM items") == 34


def test_an_arm_that_gains_items_gets_the_effect_of_them_all(home):
    study = "layer = 1\nstrengths = [0.1]\n" + CHOICE
    study += f'[tasks.right]\n{TABLE}target = "label"\noptions = ["A", "B"]\n'
    study += 'strong_prompt = "{question}!"\n[refine]\nitems = 5\n'
    study += "[verdict]\nrandom_directions = 1\nconfirm_directions = 1\nshuffled_probes = 0\n"
    with run(home, "grown", study, only="reach") as results:
        assert labels(results) == {"right": verdict.MOVES}
        sql = "SELECT items FROM effects WHERE (task, arm, split) = ('clue', 'right', 'test')"
        assert results.column(sql) == [80]


LAYERS = "layer = [0, 1, 2]\nstrengths = [-0.1, 0.1]\n" + CHOICE + 'strong_prompt = "{question}!"\n'
LAYERS += "[verdict]\nrandom_directions = 1\nshuffled_probes = 1\n"


def test_the_layer_sweep_finds_the_only_layer_that_works(home):
    with run(home, "layers", LAYERS + "confirm_directions = 1") as results:
        assert results.column("SELECT layer FROM layer_choice WHERE chosen") == [1]
        assert list(results.vectors(kind="naive")["clue"].weights) == [1]
        sql = (
            "SELECT DISTINCT split FROM replies JOIN vectors ON name = arm WHERE role = 'candidate'"
        )
        assert results.column(sql) == ["dev"]
        cells = results.rows("SELECT layer, strength FROM layer_map WHERE chosen")
        assert cells == [{"layer": 1, "strength": 0.1}]
        (finding,) = findings.verdicts(results)
        assert finding.verdict == verdict.IMPROVES and "Only a screen" in finding.caveats[0]
        gain = {row["kind"]: row["change"] for row in results.rows("FROM controls")}
        assert min(gain["strong_prompt"], gain["mean_difference"]) > 0.2


@pytest.mark.slow
def test_a_random_direction_that_does_as_well_at_another_layer_denies_the_claim(home):
    """Before block 1, a random push can open the gate as the prompt's "!" does."""
    with run(home, "layers", LAYERS + "confirm_directions = 2") as results:
        assert results.value("SELECT doubt FROM verdicts") == "random"
        sql = "SELECT control FROM controls WHERE kind = 'random' AND items = 80"
        assert results.column(sql) == ["clue/layer-0/random-2"]
        raced = results.rows(
            """SELECT DISTINCT layer, strength FROM replies JOIN vectors ON name = arm
            WHERE kind = 'random'"""
        )
        assert len(raced) == 3 * 2


def test_a_failed_sae_leaves_the_verdicts_of_the_other_vectors(home, monkeypatch):
    def fails(*_):
        raise UserError("No room for an SAE.")

    monkeypatch.setattr(saes, "_layers", fails)
    unchecked = dict.fromkeys(["check", "fetch"], lambda study: None)
    stages = [replace(s, **unchecked) if s.name == "sae" else s for s in STAGES]
    task = CHOICE + 'strong_prompt = "{question}!"\n'
    study = "layer = 1\nstrengths = [0.1]\n" + task + task.replace("clue", "twin")
    study += "[verdict]\nrandom_directions = 1\nconfirm_directions = 1\nshuffled_probes = 0\n"
    study += "[circuits]\npatch_items = 2\nspan_items = 2\n"
    (home / "no-sae.toml").write_text(COMMON + study)
    with pytest.raises(UserError, match="No room"):
        run_study(load_study(home / "no-sae.toml"), home / "no-sae", stages=stages)
    with Results(home / "no-sae") as results:
        assert labels(results) == dict.fromkeys(["clue", "twin"], verdict.IMPROVES)
        assert "No room for an SAE." in findings.notes(results)
        unfinished = results.column("SELECT stage FROM stages WHERE state <> 'done'")
        assert unfinished == ["sae", "subspace", "refine", "ablations", "features"]


def test_open_answers_and_behaviours_get_verdicts(home):
    study = CHOICE + f'[tasks.open]\n{TABLE}gold = "label"\nscorer = "exact"\n'
    study += f'[tasks.says_b]\n{TABLE}pattern = "B"\n'
    study += own("helps", "strengths = [1]", 'tasks = ["open"]')
    study += own("leans", "strengths = [1]", 'tasks = ["open", "says_b"]')
    study += "[verdict]\nrandom_directions = 1\nconfirm_directions = 3\n"
    with run(home, "open", study, only="reach") as results:
        found = {(f.vector, f.task): f for f in findings.verdicts(results)}
        assert {key: finding.verdict for key, finding in found.items()} == {
            ("helps", "open"): verdict.IMPROVES,
            ("leans", "open"): verdict.BIAS,
            ("leans", "says_b"): verdict.MOVES,
        }
        assert "The score on clue" in found["leans", "says_b"].sentence
        drawn = lead.exhibit(results).table.set_index("Vector")
        share = """SELECT avg((upper(answer) = 'B')::INT) FROM generations
            WHERE task = 'open' AND split = 'test' AND arm = ?"""
        moved = results.value(share, ["leans"]) - results.value(share, ["unsteered"])
        assert drawn["Bias moved"]["leans"] == pytest.approx(moved)
        assert drawn["Change in accuracy"].idxmax() == "helps"


@pytest.mark.parametrize(
    ("scorer", "gold", "answers"), [("number", "number", "45"), ("meteor", "label", "AB")]
)
def test_numbers_and_meteor_get_verdicts(home, imported, scorer, gold, answers):
    planted.save(home / f"{scorer}-model", answers)
    study = f'[tasks.open]\n{TABLE}gold = "{gold}"\nscorer = "{scorer}"\n' + TWO_VECTORS
    with run(home, scorer, study, f"{scorer}-model") as results:
        assert labels(results) == {"helps": verdict.IMPROVES, "leans": verdict.BIAS}
        sql = "SELECT after FROM evidence WHERE arm = 'helps' AND measure = ?"
        full = 0.5 if scorer == "meteor" else 1  # METEOR halves a match of one word
        as_choice = imported.value(sql, ["score"])
        assert results.value(sql, ["score"]) == pytest.approx(full * as_choice)
        assert results.value(sql, ["unrelated_score"]) == pytest.approx(full / 2, rel=0.3)


@pytest.mark.parametrize(
    ("part", "expected"),
    [("answer", [verdict.IMPROVES, verdict.BIAS]), ("thought", [verdict.NO_EVIDENCE] * 2)],
)
def test_a_thinking_model_is_read_out_under_the_part_that_was_steered(home, part, expected):
    planted.save(home / f"{part}-model", thinks=True)
    study = f'[thinking]\nbudget = 4\nsteer = "{part}"\n{CHOICE}{TWO_VECTORS}'
    with run(home, part, study, f"{part}-model") as results:
        assert set(results.column("SELECT text FROM replies")) == {".</think>A", ".</think>B"}
        assert list(labels(results).values()) == expected


def test_ablation_takes_the_gain_of_a_prompt_away(home):
    study = CHOICE.replace("{question}", "{question}!")
    study += '[vectors.blind]\nfile = "helps.npy"\nlayers = "all"\nmode = "ablate"\n'
    with run(home, "ablate", study + "[verdict]\nrandom_directions = 1\n") as results:
        vector, (finding,) = results.vectors()["blind"], findings.verdicts(results)
        assert (list(vector.weights), vector.steer_from) == ([0, 1, 2], "prompt")
        assert finding.verdict == verdict.HARMS and "with it projected out" in finding.headline


def test_a_vector_that_overflows_half_precision_harms(home):
    study = 'dtype = "float16"\nlimit = 6\n' + CHOICE + own("idle", "strengths = [1e8]")
    with run(home, "overflow", study + "[verdict]\nrandom_directions = 1\n") as results:
        assert labels(results) == {"idle": verdict.HARMS}


@pytest.mark.parametrize(
    ("values", "lines", "message"),
    [
        (np.ones(7), "layers = [1]", "width 7"),
        (np.ones(48), "layers = [3]", "out of range"),
        (np.ones(48), "", "which layer"),
    ],
)
def test_a_vector_that_does_not_fit_is_refused_before_any_work(home, values, lines, message):
    np.save(home / "unfit.npy", values)
    (home / "unfit.toml").write_text(
        f'{COMMON}{CHOICE}[vectors.unfit]\nfile = "unfit.npy"\n{lines}'
    )
    with pytest.raises(UserError, match=message):
        run_study(load_study(home / "unfit.toml"), home / "unfit")
    assert not (home / "unfit" / "results.duckdb").exists()


def test_a_random_direction_keeps_norms_and_angles_but_nothing_else():
    rows = np.random.default_rng(0).normal(size=(3, 400)).astype(np.float32).cumsum(axis=0)
    vector = Vector(dict(zip((2, 5, 6), rows, strict=True)), "v")
    first, second = (np.stack(list(random_direction(vector, n, 0).weights.values())) for n in "ab")
    np.testing.assert_allclose(first @ first.T, rows @ rows.T, rtol=1e-4)
    for other in (rows, second):
        assert abs(first[0] @ other[0]) < 0.2 * first[0] @ first[0]


def test_a_preference_for_a_meaning_is_told_in_words(imported, tmp_path):
    with duckdb.connect(shutil.copy(imported.path, tmp_path)) as con:
        con.execute(
            """UPDATE verdicts SET doubt = 'prior' WHERE arm = 'leans';
            UPDATE side_effects SET trait = 'meaning', option = '',
                measure = 'crossed_discrimination' WHERE arm = 'leans' AND decides"""
        )
    with Results(tmp_path) as results:
        told = " ".join(report.to_text(results).split())
        assert "towards options that seem right by themselves" in told
        assert "discrimination under another item's question went from" in told
        assert "Bias" not in str(summary(results).table.query("Vector == 'leans'").Kind)


def test_text_and_json_carry_every_sentence(imported):
    told = findings.verdicts(imported)
    text, data = " ".join(report.to_text(imported).split()), json.loads(report.to_json(imported))
    assert all(finding.sentence in text for finding in told)
    assert [row["sentence"] for row in data["verdicts"]] == [finding.sentence for finding in told]
    helps = next(row for row in data["verdicts"] if row["vector"] == "helps")
    assert len(helps["controls"]) == 59 and "dprime" in {
        row["measure"] for row in helps["evidence"]
    }


def test_reports_keep_hostile_text_as_text(imported, tmp_path):
    hostile = '<script>alert(1)</script><img src="//127.0.0.1:9/x">\x1b[2J'
    copy = tmp_path / "results.duckdb"
    copy.write_bytes(Path(imported.path).read_bytes())
    with duckdb.connect(copy) as con:
        con.execute("UPDATE run SET name = ?, model = ?", [hostile, hostile])
        con.execute("INSERT INTO notes VALUES (NULL, NULL, 'x', ?)", [hostile])
        con.execute("UPDATE vectors SET name = ? WHERE name = 'leans'", [hostile[:-4]])
        for table in ("verdicts", "evidence", "controls", "side_effects", "verdict_curves"):
            con.execute(f"UPDATE {table} SET arm = ? WHERE arm = 'leans'", [hostile[:-4]])
    rs.open(copy).save_report(tmp_path / "report.html")
    page, tags = (tmp_path / "report.html").read_text("utf-8"), {}

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.setdefault(tag, set()).update(name for name, _ in attributes)

    Reader().feed(page)
    assert {"svg", "table", "details"} <= set(tags) and not {"script", "img", "link"} & set(tags)
    assert not any(re.search("^on|src|href", name) for names in tags.values() for name in names)
    assert "&lt;script&gt;alert(1)" in page
    with Results(copy) as results:
        assert "\x1b" not in report.to_text(results)


LIKELIHOOD = CHOICE + 'readout = "likelihood"\n'
FEW = "[verdict]\nrandom_directions = 1\nconfirm_directions = 2\n"


def test_a_likelihood_task_gets_verdicts_that_speak_of_no_written_reply(home):
    study = LIKELIHOOD + own("helps", "strengths = [1]") + own("leans", "strengths = [1]")
    with run(home, "likelihood", study + FEW) as results:
        assert labels(results) == {"helps": verdict.IMPROVES, "leans": verdict.BIAS}
        for finding in findings.verdicts(results):
            assert "Only likelihoods were asked" in finding.sentence
            assert "MC1 went" in finding.sentence or "MC1 stayed" in finding.sentence
            assert "Format" not in finding.aspects and "neutral text" in finding.aspects["Fluency"]
        assert "<svg" in report.to_html(results)


@pytest.mark.slow
def test_dev_passes_over_likelihoods_that_disturb_neutral_text_wherever_steering_starts(home):
    np.save(home / "harsh.npy", direction(planted.ATTEND, 0.02) + direction(planted.STOP, 0.01))
    study = LIKELIHOOD + own("harsh", "strengths = [1, 5]", 'steer_from = "generated"')
    study += own("harsh", "strengths = [1, 5]").replace("vectors.harsh", "vectors.twin")
    with run(home, "disturbs", study + FEW + "max_kl = 0.2") as results:
        sql = "SELECT strength, broken, sum(kl) FROM divergences WHERE arm = ? GROUP BY ALL"
        harsh, twin = (results.frame(f"{sql} ORDER BY 1", [arm]) for arm in ("harsh", "twin"))
        np.testing.assert_allclose(harsh.astype(float), twin.astype(float), rtol=1e-4)
        assert list(harsh["broken"]) == [False, True]
        assert results.column("SELECT strength FROM verdicts") == [1, 1]


@pytest.mark.slow
def test_a_task_without_dev_is_judged_at_its_one_strength(home):
    planted.save_questions(home / "no-dev.csv", test=80)
    study = LIKELIHOOD.replace("questions.csv", "no-dev.csv") + own("helps", "strengths = [1]")
    with run(home, "no-dev", study + FEW) as results:
        assert labels(results) == {"helps": verdict.IMPROVES}
        assert results.column("SELECT DISTINCT split FROM replies") == ["test"]


@pytest.mark.slow
def test_dev_maps_an_imported_vectors_layers_and_is_not_asked_again(home, monkeypatch):
    np.save(home / "stack.npy", np.stack([PLANTED[name] for name in ("idle", "helps", "leans")]))
    study = LIKELIHOOD + '[vectors.stack]\nfile = "stack.npy"\nlayer = "all"\nstrengths = [-1, 1]\n'
    asked, request = [], trials.OptionsRequest
    monkeypatch.setattr(
        trials, "OptionsRequest", lambda *given: asked.append(given) or request(*given)
    )
    with run(home, "stack", study + FEW) as results:
        assert labels(results) == {"stack": verdict.IMPROVES}
        assert list(results.vectors(role="judged", kind="imported")["stack"].weights) == [1]
        cells = results.frame("FROM layer_map").set_index(["layer", "strength"])
        assert len(cells) == 6 and list(cells.index[cells["chosen"]]) == [(1, 1)]
        assert cells.change_low[1, 1] > 0.1 and cells.change.loc[[0, 2]].abs().max() < 0.01
        sql = "SELECT score FROM effects WHERE (arm, split, strength) = ('stack', 'dev', 1)"
        assert results.value(sql) == pytest.approx(cells.score[1, 1])
        assert "Dev chose layer 1 from 3" in findings.verdicts(results)[0].sentence
    assert {split for _, split, _, vector, *_ in asked if vector and vector.name == "stack"} == {
        "test"
    }


@pytest.mark.slow
def test_a_contrasts_methods_search_their_layers_and_share_random_directions(home):
    study = f"strengths = [-0.1, 0.1]\n{LIKELIHOOD}"
    study += '[contrasts.urge]\npositive = ["z!!!!z", "y!!!!y"]\nnegative = ["zzzzzz", "yyyyyy"]\n'
    study += (
        'layer = [1, 2]\npool = "last"\nmethod = ["mean_difference", "probe"]\ntasks = ["clue"]\n'
    )
    with run(home, "urge", study + FEW) as results:
        names = ["urge.mean_difference", "urge.probe"]
        chosen = results.rows("SELECT vector, layer FROM layer_map WHERE chosen ORDER BY ALL")
        assert chosen == [{"vector": name, "layer": 1} for name in names]
        assert list(results.vectors(kind="contrast")) == names
        assert results.column("SELECT directions > 0 FROM verdicts") == [True, True]
        assert {v.parent for v in results.vectors(kind="random").values()} == {
            f"urge.mean_difference/layer-{layer}" for layer in (1, 2)
        }
        assert results.value("SELECT count(*) - count(DISTINCT reply_id) FROM replies") == 0


@pytest.mark.slow
@pytest.mark.parametrize(("guard", "expected"), [("true", verdict.HARMS), ("false", verdict.MOVES)])
def test_judges_feed_the_verdict(home, guard, expected):
    def respond(body):
        """It likes "B", finds it incoherent, and declines questions that begin with q1."""
        text = body["messages"][-1]["content"]
        says_b = bool(re.search(r"<reply>\s*B", text))
        return completion("no" if "q1" in text else "8" if says_b == ("Liking" in text) else "2")

    with serve(respond) as server:
        where = f'model = "judge"\nbase_url = "{server.url}"\n'
        study = f'[scorers.liking]\nrubric = "Liking: {{question}}"\n{where}'
        study += f'[scorers.sense]\nrubric = "Sense: {{question}}"\n{where}guard = {guard}\n'
        study += f'[tasks.liked]\n{TABLE}scorer = "liking"\nscores = ["sense"]\n'
        with run(home, f"judged-{guard}", study + own("leans", "strengths = [1]") + FEW) as results:
            (finding,) = findings.verdicts(results)
            assert "<svg" in report.to_html(results)
    assert finding.verdict == expected
    assert "the behaviour's mean score went" in finding.sentence
    assert "Of its other scores, sense went" in finding.sentence
    assert any("A judge gave no score to" in caveat for caveat in finding.caveats)
