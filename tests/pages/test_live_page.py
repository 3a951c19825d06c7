"""The Live, Heads and Spans pages, in Chromium and without a browser."""

import json
import re
import shlex
import shutil
import zipfile
from html import unescape
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import browser
import neuronpedia_server
import numpy as np
import plain
import pytest
import serving
import tiny
import torch
from playwright.sync_api import expect

from reasonscope import store
from reasonscope.backend.rows import Edit, Row, Sampling
from reasonscope.backend.server import replay
from reasonscope.backend.server.errors import ApiError
from reasonscope.backend.steering import steering_edits
from reasonscope.clients.live_client import Backend
from reasonscope.processes import uploads
from reasonscope.processes.launch import EXAMPLE
from reasonscope.vectors import Vector
from reasonscope.views.live import offers
from reasonscope.views.live.setup import Named, Setup

REFINED = "SELECT min(task) FROM head_grids WHERE minus IS NOT NULL"
LOADING = ApiError(503, "The model is still loading.").response()


@pytest.fixture(scope="module")
def backend(talker, study_run):
    with serving.backend(talker, study_run) as running:
        yield running


@pytest.fixture(scope="module")
def window(chromium, backend, study_run, shared_folder):
    """Opens Live in the one window of a dashboard that reaches the backend by a forwarded port."""
    env = {"REASONSCOPE_CACHE": str(shared_folder / "cache")}
    with (
        serving.forwarded(backend.url) as url,
        browser.serve(chromium, [study_run], url, env) as server,
        browser.open_window(chromium) as page,
    ):
        yield lambda **query: server.visit(f"live?{urlencode(query)}", page=page)


@pytest.fixture
def live(show, backend, study_run, monkeypatch):
    """Runs the page without a browser."""
    monkeypatch.setenv("REASONSCOPE_BACKEND", backend.url)
    return lambda **query: show("live", [study_run], **query)


def by_plain_hooks(backend, turns, *edits, system=None):
    """A pattern for each reply of a conversation. Shading marks the ends of lines."""
    card, network, replies = backend.engine.card, backend.engine.network, []
    messages = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        row = Row(card.prompt(messages), (), Sampling(48), edits)
        text = card.decode(plain.generate(network, row, card.stop_tokens)[0])
        messages.append({"role": "assistant", "content": text})
        replies.append(re.compile("^" + "↵?\n".join(map(re.escape, text.split("\n"))) + "$"))
    return replies


def reply(page, label):
    return page.locator(".rs-label", has_text=re.compile(f"^{re.escape(label)}$")).locator(
        "+ .rs-text"
    )


def say(page, text):
    page.get_by_placeholder("Write a message").fill(text)
    page.get_by_placeholder("Write a message").press("Enter")


def ready(page):
    expect(page.get_by_text(re.compile(r"^(\d) of \1 strengths ready"))).to_be_visible()
    return browser.settle(page)


@pytest.mark.slow
def test_a_conversation_follows_its_controls_and_survives(window, backend, results, monkeypatch):
    tone, other = (results.vectors()[name] for name in ("tone", "deductive"))
    asked, submit = [], backend.engine.submit
    monkeypatch.setattr(backend.engine, "submit", lambda r, *x: asked.extend(r) or submit(r, *x))
    turns = ["How was your day?", "![x](http://127.0.0.1:9/x.png) <script>"]

    def expect_replies(label, *edits):
        for side, each in (("Unsteered", ()), (label, edits)):
            expected = by_plain_hooks(backend, turns, *each, system="Be brief.")
            expect(reply(page, side)).to_have_text(expected)

    page = window(vector="tone", strength=0.25)
    page.get_by_role("button", name="System message").click()
    page.get_by_role("textbox", name="System message").fill("Be brief.")
    page.get_by_role("heading", name="Live").click()
    expect(page).to_have_url(re.compile("setup="))
    browser.settle(page).get_by_role("button", name=turns[0]).click()
    say(ready(page), turns[1])
    expect_replies("tone at +0.25", *steering_edits(tone, 0.25))
    expect(reply(ready(page), "User").last.locator("span")).to_have_count(len(turns[1]))

    # The slider generates nothing, keeps the link's strength as a stop, and leaves a draft alone.
    page.get_by_placeholder("Write a message").fill("A draft")
    page.get_by_role("slider").press("ArrowRight")
    expect_replies("tone at +0.3", *steering_edits(tone, 0.3))
    ready(page).get_by_role("slider").press("ArrowLeft")
    expect_replies("tone at +0.25", *steering_edits(tone, 0.25))
    assert sum(row.sampling is not None for row in asked) == 2 * 6
    expect(page.get_by_placeholder("Write a message")).to_have_value("A draft")

    browser.choose(ready(page), "Mix in", "deductive")
    page.keyboard.press("Escape")
    page.get_by_role("spinbutton", name="Weight of deductive").fill("-2")
    page.keyboard.press("Enter")
    mix = "(1 × tone − 2 × deductive) at +0.25"
    edits = [*steering_edits(tone, 0.25), *steering_edits(other, -0.5)]
    expect_replies(mix, *edits)
    browser.open_from_menu(ready(page), "vectors")
    browser.open_from_menu(page, "live")
    expect_replies(mix, *edits)
    ready(page).reload()
    expect_replies(mix, *edits)

    with page.expect_download() as saved:
        ready(page).get_by_role("button", name="Download with Python").click()
    record = json.loads(zipfile.ZipFile(saved.value.path()).read("replies.json"))
    assert record["setup"]["turns"] == turns and len(record["replies"]) == 2 * 6

    with monkeypatch.context() as outage:
        outage.setattr(backend.gateway, "app", LOADING)
        page.get_by_role("slider").press("ArrowRight")
        say(page, "Are you there?")
        expect(page.get_by_text("This page carries on when it is ready.")).to_be_visible()
        expect(page.get_by_role("spinbutton", name="Weight of deductive")).to_have_value("-2.00")
    turns.append("Are you there?")
    edits = [*steering_edits(tone, 0.3), *steering_edits(other, -0.6)]
    expect_replies(mix.replace("0.25", "0.3"), *edits)

    ready(page).get_by_role("button", name="Judge this vector").click()
    expect(page).to_have_title("Studies · Reasonscope")
    judged = Vector.load(uploads.find(re.search(r"file=(\w+)", page.url)[1]).path)
    assert np.allclose(judged.at(0.3)[1], sum(edit.value for edit in edits), atol=1e-5)


@pytest.mark.slow
def test_stop_ends_the_backends_work(window, backend, monkeypatch):
    page, submit, tickets = window(vector="tone"), backend.engine.submit, []

    def unheard(rows, taps, listener):
        """These rows would never end by themselves, as the engine does not get to them."""
        tickets.append(submit([], taps, listener))
        return tickets[-1]

    cancelled = []
    with monkeypatch.context() as patch:
        patch.setattr(backend.engine, "submit", unheard)
        patch.setattr(backend.engine, "cancel", cancelled.append)
        say(page, "Go on")
        serving.wait_until(lambda: tickets)
        tickets[0].unfinished = 1
        page.get_by_role("button", name="Stop").click()
        serving.wait_until(lambda: cancelled == tickets)
        expect(page.get_by_text("Stopped", exact=True)).to_have_count(2)
    page.get_by_role("button", name="Resume").click()
    expect(reply(page, "Unsteered")).to_have_text(by_plain_hooks(backend, ["Go on"]))
    ready(page).get_by_role("button", name="Undo").click()
    expect(page.get_by_placeholder("Write a message")).to_have_value("Go on")
    page.go_back()
    expect(reply(page, "User")).to_have_text("Go on")


@pytest.mark.slow
def test_an_uploaded_vector_steers_once_its_layer_is_known(window, backend, talker, tmp_path):
    values = np.random.default_rng(0).standard_normal(48, np.float32)
    np.save(tmp_path / "bare.npy", values)
    np.save(tmp_path / "narrow.npy", np.ones((4, 40)))
    page = window(setup=Setup(model=str(talker), turns=["Well?"]).packed(), make="file")
    for name, said in (("narrow", "has 40 values a layer"), ("bare", "give its layer")):
        page.locator("input[type=file]").set_input_files(tmp_path / f"{name}.npy")
        expect(page.get_by_test_id("stFileUploader")).to_contain_text(name)
        browser.settle(page).get_by_role("button", name="Steer with it").click()
        expect(page.get_by_text(said)).to_be_visible()
    page.get_by_role("spinbutton", name="Layer").fill("2")
    page.get_by_role("button", name="Steer with it").click()
    expected = by_plain_hooks(backend, ["Well?"], Edit(("resid", 2), torch.tensor(values)))
    expect(reply(page, "bare.npy, layer 2 at +1")).to_have_text(expected)
    expect(page.get_by_text("the link works only on this dashboard")).to_be_visible()


def text_of(app):
    html = "".join(element.proto.body for element in app.main.get("html"))
    return unescape(re.sub("<.*?>", "", html, flags=re.S)).replace("↵", "")


def press(app, label):
    next(button for button in app.button if label in button.label.replace("\\", "")).click().run()
    assert not app.exception and not app.error


def test_a_sent_sample_is_written_again_and_compared(live, show, altered, results):
    [sent] = results.rows(
        """SELECT task, item_id AS item, sample, arm AS vector, strength, text FROM replies
        WHERE sample = 2 AND strength <> 0 ORDER BY ALL LIMIT 1"""
    )
    text, query = sent.pop("text"), {key: str(value) for key, value in sent.items()}
    shown = text_of(live(**query))
    assert text in shown and shown.count("Same as the recorded reply") == 2
    sql = "UPDATE replies SET text = 'Other', tokens = [70, 71] WHERE strength <> 0"
    app = show("live", [altered("run", sql)], **query)
    assert text in text_of(app) and "Differs from the recorded replyRecordedOther" in text_of(app)
    assert "(float32 on cpu) parts from the record" in browser.plain(app.caption)


def test_a_record_that_needed_ties_is_not_called_the_same(
    live, show, altered, results, monkeypatch
):
    monkeypatch.setitem(replay.ROUNDING, "float32", 1e6)
    [sent] = results.rows(
        """SELECT task, item_id AS item, arm AS vector, strength FROM replies
        WHERE sample = 0 AND variant = 'weak' AND strength <> 0 ORDER BY ALL LIMIT 1"""
    )
    run = altered("run", "UPDATE replies SET tokens = [70, 71] WHERE strength <> 0")
    shown = text_of(show("live", [run], **{key: str(value) for key, value in sent.items()}))
    assert "kept through 3 ties" in shown and shown.count("Same as the recorded reply") == 1


def test_a_reply_that_a_link_dictates_is_tagged_as_such(live, talker):
    setup = Setup(model=str(talker), turns=["Well?"], prefill="I hate", options=["you"])
    assert "The likeliest of 1 option, after a given start" in text_of(live(setup=setup.packed()))


@pytest.mark.parametrize(("page", "query"), [("examples", {}), ("behaviour", {"view": "Puzzles"})])
def test_other_pages_send_what_live_replays(live, show, study_run, page, query):
    link = browser.links(show(page, [study_run], **query))["Send to Live"]
    shown = text_of(live(**dict(parse_qsl(urlsplit(link).query))))
    assert "Same as the recorded reply" in shown and "Differs" not in shown


def test_typed_examples_become_the_vector(live):
    app = live(vector="tone", make="examples")
    app.text_area(key="live-negative").set_value("So bright!")
    for typed, refusal in ("So. " * 600, "has 2,399 characters"), ("a\n" * 201, "has 201 examples"):
        app.text_area(key="live-positive").set_value(typed)
        next(button for button in app.button if button.label == "Make the vector").click().run()
        assert refusal in browser.plain(app.error)
    app.text_area(key="live-positive").set_value("So grey.\n\nAll is lost.")
    press(app, "Make the vector")
    app.chat_input[0].set_value("Well?").run()
    [typed] = app.session_state["live-setup"].sources
    assert typed.positive == ("So grey.", "All is lost.") and "mine at +0.3" in text_of(app)
    assert "vector" not in app.query_params and "make" not in app.query_params


@pytest.mark.slow
def test_a_feature_is_sent_or_found_on_neuronpedia(live, show, altered, study_run, monkeypatch):
    run = altered("run", "UPDATE saes SET neuronpedia = 'tiny/1-res' WHERE role = 'features'")
    shutil.copytree(study_run / store.FILES, run / store.FILES)
    with neuronpedia_server.serve() as server, store.Results(run) as results:
        monkeypatch.setenv("REASONSCOPE_NEURONPEDIA_URL", server.url)
        sae = results.value("SELECT name FROM saes WHERE role = 'features'")
        app = show("live", [run], make="feature")
        app.text_input[0].set_value("gloom")
        press(app, "Search")
        assert any("No explanation" in button.label for button in app.button)
        press(app, "about gloom")
    sent, replies = show("live", [run], sae=sae, feature="5"), []
    for each in (app, sent):
        each.chat_input[0].set_value("Well?").run()
        replies.append(text_of(each).partition(" at +0.3")[2])
    assert replies[0] == replies[1] != ""
    assert "not at hand" in browser.plain(live(sae="sae-0123", feature="5").error)


@pytest.mark.parametrize(
    ("query", "named"),
    [
        ({"vector": "nosuch"}, "The vector “nosuch” is not here"),
        ({"task": "deductive", "item": "nosuch"}, "no item “nosuch”"),
        ({"strength": "nan"}, "The strength “nan” is not here"),
        ({"setup": "eNqrVirJ"}, "may have been cut short"),
    ],
)
def test_what_a_link_names_is_never_replaced(live, query, named):
    app = live(**query)
    assert named in browser.plain([*app.warning, *app.error]) and not app.chat_input


def test_without_its_backend_live_says_why_and_shows_what_was_recorded(
    show, study_run, results, tmp_path, monkeypatch
):
    copied = shutil.copy(study_run / store.FILE, tmp_path / "from the gpu.duckdb")
    monkeypatch.setenv("REASONSCOPE_BACKEND", url := f"http://127.0.0.1:{browser.free_port()}")
    app = show("live", [copied], task="deductive", vector="tone")
    said, command = browser.plain(app.warning).split("reasonscope serve")
    assert "No backend answers at" in said and "(recorded)" in text_of(app)
    assert shlex.split(command) == ["--run", str(copied), "--port", url.split(":")[-1]]
    for where in ("sample = 2 AND strength <> 0", "variant = 'strong'"):
        [sent] = results.rows(
            f"""SELECT task, item_id AS item, variant, sample, nullif(arm, 'unsteered') AS vector,
            nullif(strength, 0) AS strength, text
            FROM replies WHERE {where} ORDER BY ALL DESC LIMIT 1"""
        )
        text = sent.pop("text")
        app = show("live", [copied], **{k: str(v) for k, v in sent.items() if v is not None})
        assert text_of(app).endswith(f"(recorded){text}")
        assert f"Item {sent['item']} of" in browser.plain(app.subheader)


def test_without_a_backend_the_example_opens_on_a_reply_that_steering_put_right(show, monkeypatch):
    monkeypatch.setenv("REASONSCOPE_BACKEND", f"http://127.0.0.1:{browser.free_port()}")
    [item] = [box.value for box in show("live", [EXAMPLE]).selectbox if box.label == "Item"]
    with store.Results(EXAMPLE) as run:
        scores = run.column(
            """SELECT score FROM generations WHERE task = 'deductive' AND item_id = ?
            AND variant = 'weak' AND sample = 0 AND (arm = 'unsteered' OR (arm, strength) IN (
                SELECT arm, strength FROM choices WHERE arm = 'logic')) ORDER BY abs(strength)""",
            [item],
        )
    assert scores == [0, 1]


def test_an_item_of_the_first_format_can_be_sent(show, monkeypatch):
    monkeypatch.setenv("REASONSCOPE_BACKEND", f"http://127.0.0.1:{browser.free_port()}")
    with store.Results(path := Path(__file__).parents[1] / "formats/1.duckdb") as run:
        sent = run.rows(
            """SELECT task, item_id AS item, sample, arm AS vector, strength, text FROM replies
            WHERE variant = 'weak' AND strength <> 0 ORDER BY sample DESC, reply_id LIMIT 1"""
        )[0]
    text = sent.pop("text")
    app = show("live", [path], **{key: str(value) for key, value in sent.items()})
    assert text_of(app).endswith(f"(recorded){text}")


def test_a_backend_that_is_loading_is_not_to_be_started(show, study_run, monkeypatch):
    with serving.open_gateway("127.0.0.1", 0) as gateway:
        monkeypatch.setenv("REASONSCOPE_BACKEND", gateway.url)
        said = browser.plain(show("live", [study_run]).warning)
    assert "still loading" in said and "reasonscope serve" not in said


def test_another_models_backend_gets_none_of_the_runs_vectors(live, talker, monkeypatch):
    setup = Setup(model=str(talker), sources=[Named(vector="tone")], turns=["Well?"])
    app = live(setup=setup.packed(), strength="0.3")
    written = text_of(app)
    with serving.backend(tiny.folder()) as other:
        monkeypatch.setenv("REASONSCOPE_BACKEND", other.url)
        before = other.engine.tokens_run
        assert text_of(app.run()) == written
        assert f"serves {tiny.folder()}, but this run's" in browser.plain(app.warning)
        assert other.engine.tokens_run == before
        press(app, "Talk to")
        assert other.engine.tokens_run > before and not app.warning
    assert app.session_state["live-setup"] == Setup(model=str(tiny.folder()), turns=["Well?"])


def test_live_needs_no_run_of_its_own(show, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("REASONSCOPE_BACKEND", backend.url)
    app = show("live", [tmp_path / "unpublished"], vector="tone")
    app.chat_input[0].set_value("Well?").run()
    assert "5 of 5 strengths ready" in browser.plain(app.caption) and "tone at +0.3" in text_of(app)


def test_vectors_are_offered_by_their_role_and_not_by_their_name(altered, backend):
    sql = """UPDATE vectors SET role = 'control' WHERE name = 'inductive';
        UPDATE vectors SET role = 'judged' WHERE name = 'deductive/neither'"""
    with store.Results(altered("run", sql)) as run:
        offered = set(offers.offered(run, None))
    assert {"deductive/neither", "tone"} < offered
    assert not {"inductive", "abductive/neither"} & offered
    served = Backend(backend.url).offered()
    assert "deductive/complementary" in served and "deductive/neither" not in served


def test_heads_say_so_when_the_answer_comes_before_any_steering(show, altered):
    sql = "UPDATE patched_replies SET positions = 0, all_heads = NULL; DELETE FROM head_grids"
    app = show("heads", [altered("run", sql)])
    assert "nothing to patch" in browser.plain(app.warning) and not app.subheader


def html_of(app):
    return "".join(element.proto.body for element in app.get("html"))


def test_heads_and_spans_state_their_findings(show, study_run, results):
    task = results.value(REFINED)
    app = show("heads", [study_run], task=task, view="Refined against naive")
    titles = browser.plain(app.subheader)
    assert "Naive: " in titles and "Refined: " in titles and "Refinement keeps" in titles
    controls = show("heads", [study_run], task=task, view="All heads at once")
    assert "ndoing all heads" in browser.plain(controls.subheader)
    alone = show(
        "heads", [study_run], task="deductive", vector="tone", view="Refined against naive"
    )
    assert "Refinement" not in browser.plain(alone.subheader)
    app = show("spans", [study_run], task=task)
    count = results.value("SELECT count(*) FROM spans WHERE arm = ?", [task])
    assert html_of(app).count("the span gains") == count
