"""The verdicts, the scores behind them, and how the run was made."""

from dataclasses import replace

import streamlit as st

from reasonscope.evidence import verdict
from reasonscope.study import published
from reasonscope.ui import shell, widgets
from reasonscope.ui.controls import choose
from reasonscope.ui.replies import open_replies
from reasonscope.ui.runs import has_rows, progress
from reasonscope.ui.selection import go
from reasonscope.views import findings, making, reach, scores, verdicts
from reasonscope.views.markup import md

BADGES = {
    verdict.IMPROVES: "green",
    verdict.MOVES: "blue",
    verdict.BIAS: "orange",
    verdict.FORMAT: "yellow",
    verdict.HARMS: "red",
    verdict.READOUT: "violet",
}
SCORED_OVER = {"all": "All items", "parsed": "Replies with an answer, as in the paper"}

run = shell.start("Overview", "Does steering make the model reason better, or only shift a bias?")


def show_evidence(finding: findings.Finding, index: int) -> None:
    if places := reach.exhibit(run, finding.task, finding.vector):
        widgets.show(replace(places, name=f"{places.name}-{index}"), open_replies)
    for exhibit in verdicts.evidence(run, finding.task, finding.vector):
        widgets.show(replace(exhibit, name=f"{exhibit.name}-{index}"))
    links = {"examples": "Read the replies"}
    if finding.vector in scores.swept(run).get(finding.task, ()):
        links["strength"] = "See every strength"
    with st.container(horizontal=True):
        for page, label in links.items():
            if st.button(label, key=f"{page}-{index}", icon=":material/arrow_forward:"):
                go(page, task=finding.task, vector=finding.vector, strength=finding.shown_at)


def show_verdicts() -> None:
    widgets.show(verdicts.summary(run), open_replies)
    found = findings.verdicts(run)
    legend = verdicts.legend([finding.verdict for finding in found])
    widgets.heading("Each verdict, and its evidence", f"{legend} {findings.BRACKETS}")
    for index, finding in enumerate(found):
        badge = f":{BADGES.get(finding.verdict, 'gray')}-badge[{md(finding.verdict.capitalize())}]"
        with st.container(border=True, gap="xxsmall"):
            with st.container(horizontal=True, vertical_alignment="center", wrap=False):
                own = scores.trial_name(run, finding.vector, finding.task) == finding.vector
                name = f"**{md(finding.vector)}** on {'its own task' if own else md(finding.task)}"
                st.markdown(f"{badge} &nbsp;{name}", width="stretch")
                is_open = st.toggle("Evidence", key=f"evidence-{index}")
            st.markdown(md(f"{finding.headline} {finding.reach}".strip()))
            lines = [f"**{name}:** {md(text)}" for name, text in finding.aspects.items()]
            st.caption("  \n".join([*lines, *map(md, finding.caveats)]))
            if is_open:
                st.space("xsmall")
                with st.container():
                    show_evidence(finding, index)


def show_scores() -> None:
    widgets.show(scores.changes(scores.chosen_changes(run), colour="Task"))
    with st.container(horizontal=True, vertical_alignment="bottom"):
        over = "all"
        if "generation" in run.column("SELECT readout FROM tasks"):
            over = choose("over", "Score over", SCORED_OVER, describe=SCORED_OVER.get, buttons=True)
        beside = widgets.choose_published(run.run["model"], published.MODELS)
    widgets.show(scores.table_one(run, over == "parsed", beside))


def show_analyses() -> None:
    """Only the open tab is worked out, because some resample their intervals."""
    first = next((title for title, tell in findings.ANALYSES.items() if tell(run)), None)
    if first is None:
        return
    widgets.heading("What the other analyses found", "Their pages, in the menu, have the figures.")
    tabs = st.tabs(list(findings.ANALYSES), default=first, key="analysis", on_change="rerun")
    for tab, tell in zip(tabs, findings.ANALYSES.values(), strict=True):
        if tab.open:
            with tab:
                widgets.points(tell(run) or ["This run has no such results. Their page says why."])


if has_rows(run, "tasks"):
    if shell.require(run, "verdicts", stop=False):
        show_verdicts()
        widgets.show(reach.shares(run))
    if shell.require(run, "effects", "sweep", stop=False):
        show_scores()
elif run.study.get("tasks"):
    shell.require(run, "tasks", "items", stop=False)
else:
    widgets.notice("This study has no tasks, so it has no verdicts or scores.")

if notes := findings.notes(run):
    widgets.heading(findings.NOTES)
    widgets.points(notes)

show_analyses()

done, planned = progress(run)
with st.expander("How this run was made", expanded=done < planned, on_change="rerun") as made:
    if made.open:
        widgets.show(making.stages(run))
        if has_rows(run, "items"):
            widgets.show(making.splits(run))
        st.caption("The study, with every default filled in:")
        st.json(run.study, expanded=False)
