"""The form for a new study: its questions, its vector, its model and size, a check, and Start."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import streamlit as st

from reasonscope.processes import asking, studies, uploads
from reasonscope.study.drafts import Draft
from reasonscope.study.previews import DryRun
from reasonscope.ui import (
    controls,
    selection,
    shell,
    study_access,
    study_questions,
    study_vector,
    widgets,
)
from reasonscope.ui.runs import offered_runs
from reasonscope.ui.selection import MissingError
from reasonscope.ui.study_questions import Keys
from reasonscope.views import studies as views

SIZES = {
    "small": {"train": 96, "dev": 24, "test": 48},
    "medium": {"train": 320, "dev": 80, "test": 200},
    "large": {"train": 1000, "dev": 250, "test": 1000},
}
_CHECKS_KEPT = 256

_checked: dict[str, DryRun] = {}  # by draft, for all readers, so that a reload finds its check


def show() -> None:
    """Shows the four steps. A mistake in one is named there, and holds up only the last."""
    questions = sections = settings = None
    with _step("1. Questions", "The model answers them with and without the vector."):
        questions = study_questions.choose(study_vector.needs_replies())
    with _step("2. What to judge", "A vector that is made here never sees a test question."):
        sections = study_vector.choose(questions)
    with _step("3. Model and size", "More items take longer, and can show a smaller effect."):
        settings = _model_and_size()
    with _step("4. Check and start", "The check reads every row, and loads no weights."):
        if not (questions and sections and settings):
            st.caption("Finish the steps above first.")
        else:
            model, size = settings
            _check_and_start(_draft(sections, model, size), questions.name, model)


@contextmanager
def _step(title: str, how: str) -> Iterator[None]:
    with st.container(border=True), shell.plain_errors():
        widgets.heading(title, how)
        yield


def _model_and_size() -> tuple[str, dict[str, int]]:
    left, right = st.columns(2)
    with right:
        size = SIZES[controls.choose("size", "Size", SIZES, describe=str.capitalize, buttons=True)]
        st.caption(
            "Up to {train:,} items to make the vector from, {dev:,} to choose its strength on, "
            "and {test:,} to test it on.".format(**size)
        )
    hint = "The dashboard's owner chooses which models are offered, with --study-model."
    try:
        model = controls.choose("model", "Model", study_access.models(), within=left, help=hint)
    except MissingError:
        raise MissingError("model", str(selection.selected("model")), hint) from None
    return model, size


def _draft(sections: Keys, model: str, size: dict[str, int]) -> Draft:
    # Small models answer in their first token, which the study's own default cannot steer.
    keys: Keys = {"model": model, "steer_from": "last_prompt_token"} | sections
    for section, caps in (("tasks", size), ("contrasts", {"max_pairs": size["train"]})):
        if section in keys:
            keys[section] = {name: own | caps for name, own in keys[section].items()}
    return Draft(keys)


def _check_and_start(draft: Draft, usual_name: str, model: str) -> None:
    if (found := _checked.get(draft.id)) is None:
        if st.button("Check the study", type="primary", icon=":material/fact_check:"):
            with st.spinner("Reading the rows and the model's tokenizer", show_time=True):
                _checked[draft.id] = asking.dry_run(draft)
            for old in list(_checked)[:-_CHECKS_KEPT]:
                _checked.pop(old, None)
            st.rerun()
    else:
        for label, prompt in views.prompts(found):
            widgets.text(prompt, label)
        widgets.show(views.cost(found))
        widgets.points([*(task.split_note for task in found.tasks), *found.notes])

    with controls.expander("toml", "The study file"):
        st.code(draft.text, "toml", wrap_lines=True)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        name = uploads.plain_name(controls.text("name", "Name", usual_name, width=260))
        starting = found and st.button("Start", type="primary", icon=":material/play_arrow:")
        make = partial(studies.bundle_draft, draft, name)
        widgets.download("Download the study", make, f"{name}.zip", "application/zip")
    if starting:
        own = (key for key in st.query_params if key not in ("run", "page"))
        # The model that is offered first may be another one tomorrow.
        form = {key: selection.selected_all(key) for key in own} | {"model": [model]}
        folder = studies.start(draft, name, offered_runs(), form)
        selection.go("studies", run=folder.name, study=folder.name)
