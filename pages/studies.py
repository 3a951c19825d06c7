"""Start a study from the browser, and follow it to its verdict."""

import streamlit as st

from reasonscope.processes.policy import studies
from reasonscope.ui import (
    controls,
    selection,
    shell,
    study_access,
    study_form,
    study_watch,
    widgets,
)

NEW = "(new study)"  # no study's name has brackets

corner = shell.head("Studies", "Have a vector judged on your own questions, or on puzzles.")
if not study_access.allowed():
    widgets.notice(study_access.OFF)
    st.stop()

selection.keep()  # so that a look at another page does not lose the form
folders = studies()
name = controls.choose("study", "Study", [NEW, *folders], within=corner)
if name == NEW:
    study_watch.link_to_running(folders)
    study_form.show()
else:
    study_watch.show(folders[name])
