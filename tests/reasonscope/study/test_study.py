from pathlib import Path

import pytest

from reasonscope.errors import UserError
from reasonscope.precompute.pipeline import STAGES
from reasonscope.study.files import PRESETS, load_study

OWN = """
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
layer = 13
max_new_tokens = 48
strengths = [-0.15, 0.15, 0.3]

[tasks.triage]
file = "cases.csv"
options = ["A", "B"]
gold = "label"
strong_prompt = "Think it through. {question}"
weak_prompt = "{question}"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_study_of_ones_own_loads_with_paths_beside_it(tmp_path, encoding):
    (tmp_path / "own.toml").write_text(OWN, encoding, newline="\r\n")
    study = load_study(tmp_path / "own.toml", limit=5)
    assert study.tasks["triage"].file == tmp_path / "cases.csv"
    assert study.model == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert (study.layers, study.limit) == ((13,), 5)


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_load(preset):
    assert load_study(preset).model


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("strengths", "strenghts", "strenghts is not a setting. Did you mean strengths?"),
        ("gold", "gld", "tasks.triage.gld is not a setting. Did you mean gold?"),
        ('gold = "label"', 'gold = "label"\nseed = 1', "Move seed above the first [section]."),
        ("[tasks.", "[vectors.v]\nfile = 'v.npy'\nlayers = 1\n[tasks.", "v.layers: give a list"),
        ('"A", "B"', "1, 2", "tasks.triage.options.0: give text, in quotes."),
        ("[tasks.triage]", "[tasks]", "tasks.file: this should be a [section]"),
        ("[tasks.", "[task.", "Did you mean tasks?"),
        ("[tasks.", "[bias.mechanism]\npiars = 1\n[tasks.", "Did you mean pairs?"),
        ("[tasks.", "[[bias.hosted]]\nmodle = 'x'\n[tasks.", "Did you mean model?"),
        ("layer = 13", "layer = -1", "layer: give a block's number"),
        ("layer = 13", "layer = 13\nlayer = 14", "not valid TOML"),
        ("-0.15, 0.15, 0.3", "0", "at least one strength other than 0"),
        ("-0.15", "nan", "strengths.0: Input should be a finite number"),
        ("triage", '"a@b"', "a name may hold only"),
        ("triage", "unsteered", '"unsteered" is taken'),
        ("Think it", r"Use \boxed{}, and think it", r"strong_prompt: \b and \f are control"),
        ("cases.csv", r"C:\data\cases.csv", "or put the text in 'single quotes'."),
        ("cases.csv", r"C:\Users\cases.csv", "or put the text in 'single quotes'."),
        ("layer = 13", "device = 'gpu'", 'device: give "auto", "cpu"'),
        ("[tasks.", "[[bias.hosted]]\nmodel = 'x'\nbase_url = 'host'\n[tasks.", "give an http://"),
        ("model =", "# model =", "add a model"),
        ("[tasks.", "[contrasts.tone]\npositive = ['a']\n[tasks.", "tone: negative is missing"),
        ("[tasks.", "[verdict]\ncost_task = 'x'\n[tasks.", "add [tasks.x]"),
    ],
)
def test_a_mistake_gets_one_line_with_the_fix(tmp_path, old, new, message):
    (tmp_path / "own.toml").write_text(OWN.replace(old, new))
    with pytest.raises(UserError) as error:
        load_study(tmp_path / "own.toml")
    assert message in str(error.value)
    assert "\n" not in str(error.value)


def test_a_table_without_a_strong_prompt_asks_for_no_sae(tmp_path):
    for text, wanted in ((OWN, True), (OWN.replace("strong_prompt", "#"), False)):
        (tmp_path / "own.toml").write_text(text)
        study = load_study(tmp_path / "own.toml")
        assert ("sae" in [stage.name for stage in STAGES if stage.wanted(study)]) == wanted


def test_an_unknown_study_lists_the_presets():
    with pytest.raises(UserError, match=r"no study file quikc.*quick"):
        load_study("quikc")


def test_a_leading_tilde_is_the_home_folder_only_before_a_slash(tmp_path):
    for name, path in (("~/a.csv", Path.home() / "a.csv"), ("~$a.xlsx", tmp_path / "~$a.xlsx")):
        (tmp_path / "own.toml").write_text(OWN.replace("cases.csv", name))
        assert load_study(tmp_path / "own.toml").tasks["triage"].file == path


def test_a_study_named_without_its_suffix_is_pointed_to(tmp_path):
    (tmp_path / "own.toml").write_text(OWN)
    with pytest.raises(UserError, match=r"Did you mean .*own\.toml"):
        load_study(tmp_path / "own")


def test_a_stage_needs_only_stages_before_it():
    for position, stage in enumerate(STAGES):
        earlier = {each.name for each in STAGES[:position]}
        assert {*stage.needs, *stage.uses} <= earlier, stage.name
