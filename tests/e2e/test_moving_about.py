"""A reader who moves between pages and runs in a browser: the URL alone decides each view."""

import re
import shutil
from urllib.parse import urlencode

import pytest
from browser import (
    LAPTOP,
    choose,
    menu,
    one_step,
    open_from_menu,
    open_window,
    query,
    serve,
    settle,
)
from paths import FORMAT_1
from playwright.sync_api import expect

from reasonscope import store
from reasonscope.processes import launch

pytestmark = pytest.mark.slow
TRIAL = {"run": "quick", "task": "deductive", "vector": "deductive"}


@pytest.fixture(scope="module")
def visit(chromium, tmp_path_factory):
    """Opens a page of one dashboard. Its run `quick` is the example, and `old` is in format 1."""
    runs = tmp_path_factory.mktemp("runs")
    for name, file in {"quick": launch.EXAMPLE / store.FILE, "old": FORMAT_1}.items():
        (runs / name).mkdir()
        shutil.copy(file, runs / name / store.FILE)
    with serve(chromium, [runs / "quick", runs / "old"]) as server, open_window(chromium) as page:
        yield lambda name, **values: server.visit(f"{name}?{urlencode(values)}", page=page)


def click(target):
    with one_step(target.page):
        target.click()


def click_mark(page, kind, index=0, label=":"):
    mark = page.locator(f"path[aria-roledescription='{kind}'][aria-label*='{label}']").nth(index)
    with one_step(page):
        mark.dispatch_event("click")


def back(page):
    with one_step(page):
        page.go_back()


def heading(page, text):
    return page.get_by_role("heading", name=text).first


def items(page):
    return re.findall(r"Item (test-\d+)", page.get_by_test_id("stMain").inner_text())


def test_only_the_run_task_and_vector_travel_and_back_restores_the_rest(visit):
    page = visit("examples", **TRIAL, outcome="broken")  # as the released manual writes a link
    expect(page.get_by_role("radio", name="Broken")).to_be_checked()
    with one_step(page):
        page.get_by_role("textbox", name="Search").fill("no such words")
        page.keyboard.press("Enter")
    click(page.get_by_role("radio", name="All"))
    choose(page, "Split", "dev")
    left = query(page)
    assert left.items() >= {"search": "no such words", "split": "dev"}.items()

    link = menu(page).get_by_role("link", name="Overview")
    expect(link).to_have_attribute("href", f"overview?{urlencode(TRIAL)}")
    assert query(open_from_menu(page, "overview")) == TRIAL
    click(page.get_by_text("Evidence", exact=True).first)
    click(page.get_by_role("link", name="Read the replies"))
    expect(heading(page, re.compile("^logic at .* of 320 test items$"))).to_be_visible()
    for _ in range(3):
        back(page)
    assert query(page) == left
    expect(page.get_by_role("textbox", name="Search")).to_have_value("no such words")
    expect(heading(page, "No item matches")).to_be_visible()


def test_a_new_run_or_task_clears_what_rested_on_the_old_in_one_step(visit):
    before = TRIAL | {"strength": "0.30", "item": "test-9", "search": "e", "page": "2"}
    page = visit("examples", **before)
    shown = items(page)
    for label, option, after in [("Run", "old", {}), ("Task", "mood", {"run": "quick"})]:
        with one_step(page):
            choose(page, label, option)
        assert query(page) == after | {label.lower(): option}
        expect(page.get_by_role("textbox", name="Search")).to_have_value("")
        assert not page.get_by_role("button", name="Close").count()
        back(page)
        assert query(page) == before and items(page) == shown and "test-9" in shown


def test_a_phrase_its_page_and_a_fold_survive_a_reload_back_and_forward(visit):
    page = visit("spans", run="quick")
    expect(page.get_by_role("combobox", name="Vector")).to_have_value("tone")  # it writes sentences
    choose(page, "Task", "deductive")
    choose(page, "Vector", "logic")
    click_mark(page, "bar", 1)
    first = items(page)
    click(page.get_by_role("button", name="Page 2", exact=True))
    second = items(page)
    assert len({*first, *second}) == 12
    page.reload()
    assert items(settle(page)) == second
    expect(heading(page, f"“{query(page)['phrase']}” gains most")).to_be_visible()
    back(page)
    assert items(page) == first
    with one_step(page):
        page.go_forward()
    assert items(page) == second

    click(open_from_menu(page, "ranking").get_by_text("the test of each two rows"))
    expect(heading(page, "pairs differ")).to_be_visible()
    back(page)
    expect(heading(page, "pairs differ")).to_be_hidden()
    with one_step(page):
        choose(page, "Task", "inductive")
    assert query(page) == {"run": "quick", "task": "inductive"}  # the fold has not opened itself


def test_a_missing_thing_is_named_until_the_reader_chooses(visit):
    page = visit("strength", run="nosuch")
    expect(page.get_by_role("alert")).to_contain_text("The run “nosuch” is not here")
    assert query(page) == {"run": "nosuch"}
    with one_step(page):
        choose(page, "Run", "quick")
    click(page.get_by_role("radio", name="0", exact=True))
    click(page.get_by_role("link", name="Open them all"))
    expect(heading(page, "Without steering")).to_be_visible()

    with one_step(page):
        choose(page, "Vector", "deductive/random-subspace")
    open_from_menu(page, "heads")
    expect(page.get_by_role("alert")).to_contain_text("“deductive/random-subspace” is not here")
    assert not page.get_by_test_id("stVegaLiteChart").count()
    with one_step(page):
        choose(page, "Vector", "logic")
    expect(heading(page, "Under logic")).to_be_visible()


def test_a_second_click_on_a_point_or_a_cell_works(visit):
    page = visit("strength", **TRIAL)
    own = "Strength: 0.15; Accuracy"
    for _ in range(2):
        click_mark(page, "circle", label=own)
        assert query(page)["strength"] == "0.15"
        click(page.get_by_role("radio", name="0.3", exact=True))
    click_mark(page, "circle", -1, "Strength: 0;")  # where the other vector's curve is on top
    assert query(page).items() >= {"vector": "deductive", "strength": "0.0"}.items()

    open_from_menu(page, "heads")
    for _ in range(2):
        click_mark(page, "rect mark")
        expect(heading(page, "L13 H0 has a mean")).to_be_visible()
        click(page.get_by_role("radio", name="All heads at once"))
        expect(heading(page, "removing deductive ")).to_be_visible()
    click(page.get_by_role("radio", name="One head"))
    with one_step(page):  # the table is a canvas, and this is the box of its second row
        page.get_by_test_id("stDataFrame").click(position={"x": 16, "y": 82})
    assert items(page) == [query(page)["item"]]

    open_from_menu(page, "features")
    clicked = []
    for bar in (1, 2, 1):
        click_mark(page, "bar", bar)
        clicked.append(query(page)["feature"])
        expect(heading(page, re.compile(f"^Feature {clicked[-1]}(:|$)"))).to_be_visible()
    assert clicked[0] == clicked[2] != clicked[1]


def test_overview_keeps_its_evidence_and_tab_until_the_run_changes(visit):
    page = visit("overview", run="quick", **{"open-analyses": 1})
    click(page.get_by_text("Evidence", exact=True).first)
    click(page.get_by_role("tab", name="Phrases"))
    left = query(page)
    click_mark(page, "circle", label="Place: In other words")
    expect(heading(page, "reworded items")).to_be_visible()
    back(page)
    assert query(page) == left
    expect(page.get_by_role("tab", name="Phrases")).to_have_attribute("aria-selected", "true")
    back(page)
    expect(page.get_by_role("tab", name="Phrases")).to_have_attribute("aria-selected", "false")
    with one_step(page):
        choose(page, "Run", "old")
    assert query(page) == {"run": "old"}
    assert not page.get_by_role("link", name="Read the replies").count()


def test_a_dot_opens_its_own_replies_and_one_step_back_returns(visit):
    page = visit("refinement", run="quick")
    click_mark(page, "circle")
    # The stored ablation has the naive vector ahead by four items in 32.
    said = (
        "deductive at +0.3 scores higher than deductive/complementary at +0.3 on 6 and lower on 2"
    )
    expect(heading(page, f"{said} of 32 test items")).to_be_visible()
    back(page)
    assert query(page) == {"run": "quick"} and page.title().startswith("Refinement")

    click(open_from_menu(page, "behaviour").get_by_role("radio", name="Steering"))
    click_mark(page, "circle")
    asked = query(page)
    expect(page.get_by_text(f"with {asked['arm']} at −0.3")).to_be_visible()


def test_back_leaves_a_first_visit_that_named_no_run(visit):
    visit("vectors", run="old")
    page = visit("ranking")
    assert query(page) == {"run": "quick"}
    click_mark(page, "rect mark", label="Vector: logic")
    assert query(page).items() >= {"vector": "logic", "category": "depth: 2"}.items()
    back(page)
    for _ in range(2):  # the address as it was typed is a step of its own
        page.go_back()
        settle(page)
    assert query(page) == {"run": "old"} and page.title().startswith("Vectors")


def test_the_fixed_bias_pages_name_the_vector_shown_and_open_their_puzzles(visit):
    page = visit("behaviour", run="quick")
    click_mark(page, "circle")
    expect(page.get_by_role("radio", name="Puzzles")).to_be_checked()
    expect(page.get_by_role("link", name="Send to Live")).to_be_visible()

    click(page.get_by_role("radio", name="Steering"))
    for vector in ("abductive", "deductive"):
        choose(page, "Vector", vector)
        titles = page.get_by_role("heading", level=3).all_inner_texts()
        assert {title.split()[0] for title in titles} == {vector}

    open_from_menu(page, "mechanism")
    with one_step(page):  # the box of the table's first row
        page.get_by_test_id("stDataFrame").click(position={"x": 16, "y": 50})
    opened = page.locator(".rs-text").all_inner_texts()
    assert any("Facts:" in text for text in opened)
    page.reload()
    assert settle(page).locator(".rs-text").all_inner_texts() == opened
    back(page)
    assert not page.locator(".rs-text").count()


def test_compare_names_a_killed_run_and_its_opposite_strengths(dashboard, study_run, altered):
    sql = """UPDATE stages SET state = 'running' WHERE stage = 'verdicts';
        UPDATE choices SET strength = -strength WHERE arm = 'tone'"""
    page = dashboard([study_run, altered("killed", sql)]).visit("compare")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("killed was interrupted"))
    expect(page.get_by_text("opposite signs for tone on")).to_be_visible()


def test_on_a_phone_the_menu_closes_after_a_tap(visit):
    page = visit("vectors", run="quick")
    page.set_viewport_size({"width": 390, "height": 800})
    page.reload()
    settle(page).get_by_test_id("stExpandSidebarButton").click()
    open_from_menu(page, "ranking")
    expect(menu(page)).not_to_be_in_viewport()
    page.set_viewport_size(LAPTOP)
