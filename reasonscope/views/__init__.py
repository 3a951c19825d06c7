"""Stored results as sentences, tables and charts, for the pages, the reports and notebooks.

A module that is named for a subject, such as `refinement` or `heads`, makes that subject's
exhibits (see `exhibit`). `findings` gathers their sentences, which `report` and `notebook` write.
They open with `lead`, the best finding over its `picture`. `charts`, `theme`, `palette`, `svg`,
`formats`, `latex`, `markup`, `wording` and `glossary` draw and format, whatever the subject.
Intervals and tests belong in `reasonscope.evidence`.
"""
