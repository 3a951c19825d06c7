"""Explains each term of art once on a page, under the text in which it first appears."""

import streamlit as st

from reasonscope.views import glossary

_KEY = "glossary"


def forget() -> None:
    """Starts a page, on which no term has been explained yet."""
    st.session_state.pop(_KEY, None)


def explain(*texts: str, place: str | None = None) -> None:
    """Shows a sentence for each term in these texts that the page has not explained yet.

    Name the `place` if it may be redrawn without the rest of the page.
    """
    known = st.session_state.setdefault(_KEY, glossary.Glossary())
    if sentences := known.new(*texts, place=place):
        st.html(glossary.as_html(sentences))
