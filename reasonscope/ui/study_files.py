"""An upload as a selection: the URL holds its id, so it survives a reload."""

from collections.abc import Iterable, Sequence

import streamlit as st

from reasonscope.errors import UserError
from reasonscope.processes import uploads
from reasonscope.processes.uploads import Upload
from reasonscope.ui import widgets
from reasonscope.ui.selection import select, selected
from reasonscope.views.markup import md


def upload(
    key: str, label: str, suffixes: Sequence[str], clears: Iterable[str] = ()
) -> Upload | None:
    """Shows the file that the URL names, or else a box to upload one. Returns that file.

    Another file clears the selections in `clears`. The same one, even mended, keeps them.
    """
    was = f"{key}-was"
    if held := find(key, suffixes):
        with st.container(horizontal=True, vertical_alignment="center"):
            st.markdown(f":material/description: **{md(held.name)}**", width="content")
            other = {key: None, was: held.name}
            st.button("Use another", f"other-{key}", on_click=select, kwargs=other, type="tertiary")
        return held

    widget = f"upload-{key}"

    def keep() -> None:
        if file := st.session_state[widget]:
            try:
                new = uploads.hold(file.name, file.getvalue(), suffixes)
                same = new.name == selected(was) or new.id == selected(key)
                select(**dict.fromkeys(() if same else clears) | {key: new.id, was: None})
            except UserError as error:
                st.session_state[f"refused-{key}"] = str(error)

    label = md(f"{label}, of up to {uploads.MAX_MB} MB")
    st.file_uploader(label, list(suffixes), key=widget, on_change=keep)
    if refusal := st.session_state.pop(f"refused-{key}", None):
        widgets.notice(refusal, "error")
    return None


def find(key: str, suffixes: Sequence[str]) -> Upload | None:
    """Returns the upload that the URL names. Says so if it is not here."""
    if not (id := selected(key)):
        return None
    if (held := uploads.find(id)) and held.path.suffix in suffixes:
        return held
    gone = f"The {key} that this link names is not here. Old uploads make room for new ones."
    widgets.notice(gone, "warning")
    return None
