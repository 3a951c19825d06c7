"""The scorer for answers that are sentences, such as rules."""

from collections.abc import Iterator, Sequence

from reasonscope.precompute.scorers import Grade, Response, scorer
from reasonscope.precompute.scorers.parsing.statements import sentences
from reasonscope.precompute.scorers.parsing.typography import normalise


@scorer("meteor", continuous=True, thresholds=(0.3, 0.1))
class Meteor:
    """Scores the best of a reply's last three sentences against the closest right answer.

    NLTK takes a second to import, so it is imported only once a task uses this scorer.
    """

    def grade(self, batch: Sequence[Response]) -> Iterator[Grade]:
        """Yield for each response the grade of its best sentence."""
        from reasonscope.precompute.scorers.parsing.word_matching import meteor

        for response in batch:
            text, origins = normalise(response.text)
            grades = [
                Grade(text[a:b], (origins[a], origins[b]), origins[a], meteor(reference, text[a:b]))
                for a, b in sentences(text)[-3:]
                for reference in response.item.references
            ]
            yield max(grades, key=lambda grade: grade.score or 0, default=Grade())

    def floor(self, golds: Sequence[str]) -> float:
        """Return the mean score of a reply made of the words that these answers share."""
        from reasonscope.precompute.scorers.parsing.word_matching import no_content_floor

        return no_content_floor(golds)
