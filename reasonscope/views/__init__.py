"""Stored results as sentences, tables and charts, for the pages, the reports and notebooks.

A module that is named for a subject, such as `refinement` or `heads`, makes that subject's
exhibits (see `exhibit`). `findings` gathers their sentences, which `report` and `notebook` write.
`charts`, `formats`, `markup`, `palette`, `svg` and `wording` draw and format, whatever the subject.
Intervals and tests belong in `reasonscope.evidence`.
"""
