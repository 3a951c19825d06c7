"""The verdicts, the scores behind them, and how the run was made."""

import streamlit as st

from reasonscope.evidence import verdict
from reasonscope.study import published
from reasonscope.ui import generation_widgets, shell, widgets
from reasonscope.ui.runs import progress
from reasonscope.views import findings, run_tables, score_tables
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
    for exhibit in findings.evidence(run, finding):
        text = {"title": exhibit.title, "how": exhibit.how, "name": f"{exhibit.name}-{index}"}
        if (chart := exhibit.chart()) is not None:
            widgets.figure(chart, exhibit.table, **text)
        else:
            widgets.table(exhibit.table, formats=exhibit.formats, **text)
    links = {"examples": "Read the replies"}
    if finding.vector in score_tables.swept(run).get(finding.task, ()):
        links["strength"] = "See every strength"
    with st.container(horizontal=True):
        for page, label in links.items():
            if st.button(label, key=f"{page}-{index}", icon=":material/arrow_forward:"):
                shell.go(page, task=finding.task, vector=finding.vector, strength=finding.shown_at)


def show_verdicts() -> None:
    verdicts = findings.verdicts(run)
    summary = findings.summary(run)
    point = widgets.figure(
        summary.chart(),
        summary.table,
        title=summary.title,
        how=summary.how,
        name=summary.name,
        note="Each vector is fitted on train, gets its strength on dev, and is judged on test. "
        "A claim must also beat random directions. Click a point to read its replies.",
    )
    generation_widgets.open_replies(point)
    legend = run_tables.legend([finding.verdict for finding in verdicts])
    widgets.heading("Each verdict, and its evidence", f"{legend} {findings.BRACKETS}")
    for index, finding in enumerate(verdicts):
        badge = f":{BADGES.get(finding.verdict, 'gray')}-badge[{md(finding.verdict.capitalize())}]"
        with st.container(border=True, gap="xxsmall"):
            with st.container(horizontal=True, vertical_alignment="center", wrap=False):
                own = score_tables.trial_name(finding.vector, finding.task) == finding.vector
                name = f"**{md(finding.vector)}** on {'its own task' if own else md(finding.task)}"
                st.markdown(f"{badge} &nbsp;{name}", width="stretch")
                is_open = st.toggle("Evidence", key=f"evidence-{index}")
            st.markdown(md(finding.headline))
            lines = [f"**{name}:** {md(text)}" for name, text in finding.aspects.items()]
            st.caption("  \n".join([*lines, *map(md, finding.caveats)]))
            if is_open:
                st.space("xsmall")
                with st.container():
                    show_evidence(finding, index)


def show_scores() -> None:
    generation_widgets.changes(score_tables.changes(run), colour="Task")
    with st.container(horizontal=True, vertical_alignment="bottom"):
        over = shell.choose(
            "over", "Score over", SCORED_OVER, describe=SCORED_OVER.__getitem__, buttons=True
        )
        beside = widgets.choose_published(run.run["model"], published.MODELS)
    table = score_tables.table_one(run, over == "parsed", beside)
    if table.empty:
        return
    widgets.table(
        table,
        title=score_tables.table_one_title(run, over == "parsed"),
        how="Test scores as in the paper's Table 1. Mono steers with the task's naive vector, "
        "complementary with its refinement. "
        + (
            "Beside each score is the share of replies that it rests on."
            if over == "parsed"
            else "Changes are in points. A clear one's 95% interval, uncorrected, leaves out zero."
        ),
        name="table-1",
        note=f"Rows marked Published are for {beside}. {published.NOTE}" * bool(beside),
        formats=score_tables.FORMATS,
    )


def show_analyses() -> None:
    """Only the open tab is worked out: some resample their intervals."""
    first = next((title for title, tell in findings.ANALYSES.items() if tell(run)), None)
    if first is None:
        return
    widgets.heading("What the other analyses found", "Their pages, in the menu, have the figures.")
    tabs = st.tabs(list(findings.ANALYSES), default=first, key="analysis", on_change="rerun")
    for tab, tell in zip(tabs, findings.ANALYSES.values(), strict=True):
        if tab.open:
            with tab:
                widgets.points(tell(run) or ["This run has no such results. Their page says why."])


def show_making(done: int, planned: int) -> None:
    widgets.table(
        run_tables.stages(run),
        title=f"{done} of {planned} stages are done",
        how="Pages fill in as stages finish. To compute or resume this run: " + run.run["command"],
        name="stages",
        note=f"Revision: {run.run['revision'] or 'none'}. Hardware: {run.run['hardware'] or 'none'}"
        f". Published {run.run['published']:%Y-%m-%d %H:%M} UTC.",
        formats={"Seconds": ",.1f", "Tokens run": ","},
    )
    if len(splits := run_tables.splits(run)):
        widgets.table(splits, title="Tasks", how="The number of items in each split.", name="tasks")
    st.caption("The study, with every default filled in:")
    st.json(run.study, expanded=False)


if shell.has_rows(run, "tasks"):
    if shell.require(run, "verdicts", stop=False):
        show_verdicts()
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
with st.expander("How this run was made", expanded=done < planned, on_change="rerun") as making:
    if making.open:
        show_making(done, planned)
