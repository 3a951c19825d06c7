"""The scorer for a behaviour that a regular expression finds."""

import re
from collections.abc import Iterator, Sequence

from reasonscope.precompute.scorers import MATCH, Grade, Response, Scorer, scorer
from reasonscope.precompute.scorers.parsing.typography import normalise


@scorer("pattern", has_pattern=True, behaviour=True)
class Pattern(Scorer):
    """Scores 1 if the task's pattern is found in a reply, in any case."""

    def grade(self, batch: Sequence[Response]) -> Iterator[Grade]:
        """Yield for each response a grade whose span is the first match."""
        search = re.compile(self.settings.pattern or "", re.IGNORECASE).search
        for response in batch:
            text, origins = normalise(response.text)
            if not text.strip():  # it held only invisible characters
                yield Grade()
                continue
            # A pattern may look for the typography itself, so the text as written comes first.
            if search(response.text):
                text, origins = response.text, range(len(response.text) + 1)
            if found := search(text):
                start, stop = origins[found.start()], origins[found.end()]
                yield Grade(MATCH, (start, stop) if found.end() else None, start, 1.0)
            else:
                yield Grade("no match", first=len(response.text))
