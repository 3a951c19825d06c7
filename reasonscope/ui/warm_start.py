"""Streamlit's command line, with the pages' libraries loading while the browser loads its own."""

import gc
import threading

from streamlit.web.cli import main


def _load() -> None:
    from reasonscope import schema
    from reasonscope.views import findings  # noqa: F401

    schema.tables()
    gc.freeze()  # or each full collection would walk these libraries, in the middle of a click


if __name__ == "__main__":
    threading.Thread(target=_load, daemon=True).start()
    main(prog_name="streamlit")
