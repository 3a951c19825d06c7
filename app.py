"""The dashboard's navigation. Start it with `reasonscope dashboard` or `streamlit run app.py`."""

from reasonscope.ui import shell

PAGES = {
    "Does it work?": {
        "overview": "summarize",
        "ranking": "leaderboard",
        "strength": "tune",
        "examples": "forum",
    },
    "What is the vector?": {"vectors": "north_east", "refinement": "join_inner"},
    "What changes inside?": {
        "features": "hub",
        "heads": "grid_on",
        "spans": "format_ink_highlighter",
    },
    "Reasoning or a fixed bias?": {"behaviour": "account_tree", "mechanism": "layers"},
    "Try it and compare": {"live": "bolt", "studies": "science", "compare": "compare_arrows"},
}

shell.serve(PAGES)
