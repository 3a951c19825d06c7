"""The Live, Heads and Spans pages, in Chromium and without a browser."""

import re
import shlex
import shutil

import browser
import plain
import pytest
import serving
import tiny
import torch
from playwright.sync_api import expect

from reasonscope import store
from reasonscope.backend.rows import Row, Sampling
from reasonscope.backend.sae.sources import of_run
from reasonscope.backend.steering import steering_edits
from reasonscope.clients.live_client import Backend, Sweep
from reasonscope.views import live

REFINED = "SELECT min(task) FROM head_grids WHERE minus IS NOT NULL"


@pytest.fixture(scope="module")
def backend(talker, study_run):
    with serving.backend(talker, study_run) as running:
        yield running


def by_plain_hooks(backend, text, *edits):
    card, network = backend.engine.card, backend.engine.network
    row = Row(card.prompt([{"role": "user", "content": text}]), (), Sampling(48), edits)
    return card.decode(plain.generate(network, row, card.stop_tokens)[0])


def reply(page, label):
    return page.locator(".rs-label", has_text=re.compile(f"^{re.escape(label)}$")).locator(
        "+ .rs-text"
    )


@pytest.mark.slow
def test_steering_live_through_a_forwarded_port(dashboard, backend, study_run, results):
    task = results.value(REFINED)
    tone, other = (results.vectors()[name] for name in ("tone", task))
    asked = []
    submit = backend.engine.submit
    with serving.forwarded(backend.url) as url, pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            backend.engine, "submit", lambda r, *more: asked.extend(r) or submit(r, *more)
        )
        server = dashboard([study_run], backend=url)
        page = server.visit("live")
        expect(page.get_by_text("5 of 5 stops ready")).to_be_visible()
        expect(page.get_by_text(re.compile(r"Steering moved feature \d+ most"))).to_be_visible()
        example = "How was your day?"
        expect(reply(page, "Unsteered")).to_have_text(by_plain_hooks(backend, example))
        steered = by_plain_hooks(backend, example, *steering_edits(tone, 0.3))
        expect(reply(page, "tone at +0.3")).to_have_text(steered)
        assert page.locator(".rs-text mark").count() and page.locator(".rs-span").count()

        page.get_by_role("slider").press("ArrowRight")
        stronger = by_plain_hooks(backend, example, *steering_edits(tone, 0.6))
        expect(reply(page, "tone at +0.6")).to_have_text(stronger)
        assert sum(row.sampling is not None for row in asked) == 5  # the slider generated nothing

        typed = "![x](http://127.0.0.1:9/x.png) <script>"
        page.get_by_role("textbox", name="Prompt").fill(typed)
        page.get_by_role("slider").press("ArrowLeft")  # a rerun must not undo the typing
        expect(reply(page, "tone at +0.3")).to_have_text(steered)
        page.get_by_role("button", name="Generate").click()
        browser.choose(browser.settle(page), "Mix in", task)
        mixed = (edit for vector in (tone, other) for edit in steering_edits(vector, 0.3))
        expect(reply(page, f"tone + {task} at +0.3")).to_have_text(
            by_plain_hooks(backend, typed, *mixed)
        )

        # A cell opens its items, and an item goes to Live at the strength that it was run at.
        page = server.visit(f"heads?task={task}")
        cells = page.get_by_test_id("stVegaLiteChart").first.locator(".mark-rect.role-mark path")
        cells.last.click(force=True)
        expect(page.get_by_text(re.compile(f"Under {task}, L3 H3 has a mean"))).to_be_visible()
        prompt = reply(browser.settle(page), "Prompt").text_content()
        page.get_by_role("button", name="Send to Live").click()
        expect(page.get_by_role("textbox", name="Prompt")).to_have_value(prompt)
        strength = results.value("SELECT strength FROM spans WHERE arm = ?", [task])
        expect(reply(page, f"{task} at {strength:+g}".replace("-", "−"))).to_have_text(
            by_plain_hooks(backend, prompt, *steering_edits(other, strength))
        )
        browser.settle(page)


def test_moved_features_are_those_of_a_plain_forward_pass(backend, results):
    messages, tone = [{"role": "user", "content": "Well?"}], results.vectors()["tone"]
    body = {"messages": messages, "steering": live.steering(results, {"tone": 1})}
    sweep = Sweep(Backend(backend.url), body | {"max_tokens": 8, "temperature": 0}, [0.5])
    assert sweep.ended.wait(90)
    found, sae = sweep.inspect("/v1/features", 0.5), of_run(results, backend.engine)
    prompt, tokens = backend.engine.card.prompt(messages), sweep.replies[0.5].tokens
    steered, bare = (
        sae.encode(plain.forward(backend.engine.network, row, found["layer"])[1][len(prompt) :])
        for row in (Row(prompt, tokens, edits=steering_edits(tone, s)) for s in (0.5, 0))
    )
    change, frame = (steered - bare).mean(0), live.feature_frame(found["features"])
    assert frame["Feature"].tolist() == change.abs().topk(10).indices.tolist()
    assert torch.allclose(
        torch.tensor(frame["Change"]).float(), change[frame["Feature"]], atol=1e-3
    )


def test_heads_say_so_when_the_answer_comes_before_any_steering(show, altered):
    sql = "UPDATE patched_replies SET positions = 0, all_heads = NULL; DELETE FROM head_grids"
    app = show("heads", [altered("run", sql)])
    assert "nothing to patch" in browser.plain(app.warning) and not app.subheader


def html_of(app):
    return "".join(element.proto.body for element in app.get("html"))


def test_without_its_backend_live_says_why_and_offers_recorded_sweeps(
    show, study_run, results, tmp_path, monkeypatch
):
    copied = shutil.copy(study_run / store.FILE, tmp_path / "from the gpu.duckdb")
    with serving.backend(tiny.folder()) as other:
        dead = f"http://127.0.0.1:{browser.free_port()}"
        for url, why in ((dead, "No backend answers at"), (other.url, f"serves {tiny.folder()}")):
            monkeypatch.setenv("REASONSCOPE_BACKEND", url)
            assert "Held-out" in browser.plain(show("vectors", [copied]).subheader)
            app = show("live", [copied], task="deductive", vector="tone")
            said, command = browser.plain(app.warning).split("reasonscope serve")
            assert why in said
            assert shlex.split(command) == ["--run", str(copied), "--port", url.split(":")[-1]]
            chosen = results.value("SELECT strength FROM choices WHERE arm = 'tone'")
            assert app.select_slider[0].value == chosen and "(recorded)" in html_of(app)
    app.select_slider[0].set_value(-0.5).run()
    text = results.value(
        """SELECT text FROM replies WHERE task = 'deductive' AND arm = 'tone' AND strength = -0.5
        AND sample = 0 AND variant = 'weak' AND item_id = ?""",
        [app.selectbox(key="choose-item").value],
    )
    assert f"tone at −0.5 (recorded){text}" in re.sub("<.*?>", "", html_of(app))


def test_live_needs_no_run_of_its_own(show, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("REASONSCOPE_BACKEND", backend.url)
    app = show("live", [tmp_path / "unpublished"], vector="tone")
    assert "5 of 5 stops ready" in browser.plain(app.caption) and "tone at +0.3" in html_of(app)


def test_vectors_are_offered_by_their_role_and_not_by_their_name(altered, backend):
    sql = """UPDATE vectors SET role = 'control' WHERE name = 'inductive';
        UPDATE vectors SET role = 'judged' WHERE name = 'deductive/neither'"""
    with store.Results(altered("run", sql)) as run:
        offered = set(live.offered(run, {}, also="deductive/no-subspace"))
    assert {"deductive/neither", "deductive/no-subspace", "tone"} < offered
    assert not {"inductive", "abductive/neither"} & offered
    served = Backend(backend.url).offered()
    assert "deductive/complementary" in served and "deductive/neither" not in served


def test_live_gives_the_thought_the_budget_that_the_study_did(show, backend, altered, monkeypatch):
    monkeypatch.setenv("REASONSCOPE_BACKEND", backend.url)
    budget = """UPDATE run SET study = replace(study, '"budget":null', '"budget":7')"""
    app = show("live", [altered("run", budget)])
    assert app.session_state["live-sweep"].body["thinking_budget"] == 7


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
    in_a, in_b = live.differences(a, b)
    assert ([a[i:j] for i, j in in_a], [b[i:j] for i, j in in_b]) == (only_a, only_b)


def test_slider_stops():
    assert live.stops(0.6, "cpu") == [-0.6, -0.3, 0, 0.3, 0.6]
    assert live.stops(0.6, "cpu", -0.05) == [-0.6, -0.05, 0, 0.3, 0.6]
    on_gpu = live.stops(0.6, "cuda", 0.9)
    assert on_gpu == sorted(set(on_gpu)) and len(on_gpu) == 31 and {0, 0.9} < set(on_gpu)
