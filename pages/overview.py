"""The best finding and its picture, then each verdict, with all else folded away."""

from dataclasses import replace
from functools import partial

import streamlit as st

from reasonscope.evidence import interest, verdict
from reasonscope.study import published
from reasonscope.ui import controls, selection, shell, terms, widgets
from reasonscope.ui.replies import open_replies
from reasonscope.ui.runs import has_rows
from reasonscope.views import findings, lead, making, reach, scores, verdicts
from reasonscope.views.exhibit import Exhibit
from reasonscope.views.markup import md

BADGES = {
    verdict.IMPROVES: "green",
    verdict.MOVES: "blue",
    verdict.BIAS: "orange",
    verdict.FORMAT: "yellow",
    verdict.HARMS: "red",
    verdict.READOUT: "violet",
}
LISTED = 8  # verdicts; any more are folded away
SCORED_OVER = {"all": "All items", "parsed": "Replies with an answer, as in the paper"}

run = shell.start("Overview", "Does steering make the model reason better, or only shift a bias?")


def show_lead() -> None:
    found = lead.exhibit(run)
    with st.container(key="lead"):
        if found.chart:
            widgets.show(found, open_replies)
        else:
            widgets.heading(found.title, f"{found.how} {found.note}")


def show_verdict(finding: findings.Finding, number: int) -> None:
    badge = f":{BADGES.get(finding.verdict, 'gray')}-badge[{md(finding.verdict.capitalize())}]"
    trial = f"**{md(finding.vector)}** on {md(finding.task)}"
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        st.markdown(f"{badge} {trial}: {md(finding.gist)}.", width="stretch")
        is_open = controls.toggle(f"{selection.OPEN}verdict-{number}", "Evidence")
    if limits := " ".join([finding.reach, *finding.caveats]).strip():
        st.caption(md(limits))
    terms.explain(finding.gist, limits)
    if is_open:
        with st.container():
            show_evidence(finding, number)
            st.space("xsmall")


def show_evidence(finding: findings.Finding, number: int) -> None:
    def named(exhibit: Exhibit) -> Exhibit:
        return replace(exhibit, name=f"{exhibit.name}-{number}")

    task, vector = finding.task, finding.vector
    told = [f"**{name}:** {md(text)}" for name, text in finding.aspects.items()]
    st.markdown(md(finding.headline))
    st.caption("  \n".join([*told, md(findings.BRACKETS)]))
    terms.explain(finding.sentence, findings.BRACKETS)
    link = partial(selection.link, task=task, vector=vector, strength=finding.shown_at)
    with st.container(horizontal=True):
        link("examples", "Read the replies", ":material/forum:")
        if vector in scores.swept(run).get(task, ()):
            link("strength", "See every strength", ":material/tune:")
    if places := reach.exhibit(run, task, vector):
        widgets.show(named(places), open_replies)
    widgets.show_all(map(named, verdicts.evidence(run, task, vector)))


def show_verdicts(found: list[findings.Finding]) -> None:
    best = interest.best_first(run)
    ranked = sorted(
        enumerate(found, 1), key=lambda each: best.index((each[1].task, each[1].vector))
    )
    labels = [finding.verdict for _, finding in ranked]
    with st.container(border=True, gap="xsmall", key="verdicts"):
        widgets.heading(verdicts.tally(labels), verdicts.legend(labels))
        for number, finding in ranked[:LISTED]:
            show_verdict(finding, number)
        if rest := ranked[LISTED:]:
            with controls.expander("verdicts", f"{len(rest)} more") as is_open:
                for number, finding in rest if is_open else ():
                    show_verdict(finding, number)


def show_comparisons() -> None:
    for exhibit in lead.others(run):
        widgets.show(exhibit, open_replies)
    widgets.show(verdicts.summary(run), open_replies)
    widgets.show(reach.shares(run))


def show_scores() -> None:
    if found:  # or this chart leads the page
        widgets.show(scores.changes(scores.chosen_changes(run), colour="Task"), open_replies)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        over = "all"
        if "generation" in run.column("SELECT readout FROM tasks"):
            over = controls.choose(
                "over", "Score over", SCORED_OVER, describe=SCORED_OVER.get, buttons=True
            )
        beside = widgets.choose_published(run.run["model"], published.MODELS)
    widgets.show(scores.table_one(run, over == "parsed", beside))


def show_analyses() -> None:
    """Only the open tab is worked out, because some resample their intervals."""
    first = next((title for title, tell in findings.ANALYSES.items() if tell(run)), None)
    with controls.tabs("analysis", findings.ANALYSES, first) as title:
        told = findings.ANALYSES[title](run)
        widgets.points(told or ["This run has no such results. Their page says why."])


def show_making() -> None:
    widgets.show(making.stages(run))
    if has_rows(run, "items"):
        widgets.show(making.splits(run))
    st.caption("The study, with every default filled in:")
    st.json(run.study, expanded=False)


show_lead()
if found := findings.verdicts(run):
    show_verdicts(found)
if notes := findings.notes(run):
    widgets.heading(findings.NOTES)
    widgets.points(notes)

# Each fold's key, its label, what draws it, and whether it starts open; None if it would be empty.
folds = [
    ("compared", "The verdicts side by side", show_comparisons, False if found else None),
    ("scores", "Test scores", show_scores, False if has_rows(run, "effects") else None),
    ("analyses", "What the other analyses found", show_analyses, not run.study.get("tasks")),
    ("making", "How this run was made", show_making, run.state() != "finished"),
]
with st.container(gap="xsmall"):
    for key, label, draw, starts_open in folds:
        if starts_open is not None:
            with controls.expander(key, label, starts_open) as is_open, shell.plain_errors():
                if is_open:
                    draw()
