"""One verdict in plain words: what to do, then reasoning, bias, format and fluency."""

from reasonscope.evidence import verdict
from reasonscope.evidence.answers import CUT_OFF_SHARE
from reasonscope.evidence.claims import CHECK, SMALLEST
from reasonscope.evidence.measures import LITTLE
from reasonscope.evidence.stored import Figures, Row, passed_over
from reasonscope.store import Tables
from reasonscope.study.verdict import VerdictSettings
from reasonscope.views import verdicts
from reasonscope.views.formats import cell
from reasonscope.views.wording import counted

_DOUBTS = {
    "fluency": "the text breaks down at that strength",
    "parse_rate": "the model stops answering",
    "other_score": "another of the task's scores clearly fell",
    "unscored": "the judge left more replies unscored in one arm than in the other",
    "length": "the replies' length moved too, and the judge's taste for length explains it",
    "confounded": "a label, position, word or length gives every answer away, so a preference "
    "would do as much",
    "position": "a preference for one position explains it",
    "readout": "the readout is not trusted",
    "chance": "it did not end clearly above chance",
    "indifference": "the choice only came nearer to a coin toss, as damage would make it, and no "
    "strength of the other sign moved it away",
    "unchanged": "no reply changed its answer",
    "replies": "the model's own replies did not clearly follow",
    "shared_score": "the format moved too, and the score did not follow with that held equal",
    "own_score": "it did not outgrow the score against unrelated references",
    "preference": "a preference for one answer explains it",
    "prior": "the gain is still there when the options stand under another question",
    "random": "a random direction did as well",
    # Results of format 1 may hold these two.
    "dprime": "the model's preference moved too and the d′ of its choices did not follow",
    "one_answer": "every item has the same right answer, so a preference would do as much",
}
_NOT_FOUND = {
    "bias": "no preference for an option clearly moved",
    "format": "the share of replies with an answer did not clearly move",
    "fluency": "the text did not clearly break down",
}
# What is said in their place where nothing was written.
_OF_LIKELIHOODS = {
    "unchanged": "no item's most probable option changed",
    "replies": "the most probable options did not clearly follow",
    "fluency": "neutral text breaks down at that strength",
}
_FIRST_TOKEN = (
    "Most answers come in the first token, which this vector cannot reach. To steer them, set "
    'steer_from = "last_prompt_token".'
)


class Story:
    """Tells one verdict from its stored figures."""

    def __init__(self, figures: Figures, first_token: bool, better: Row | None) -> None:
        """`first_token` says that most of the task's answers come in a reply's first token.

        `better` is a strength that gains on test, though dev did not choose it.
        """
        self.figures, self.row, self.better = figures, figures.verdict, better
        self.likelihood = self.row["likelihood"]
        self.unreachable = (
            first_token and self.row["steer_from"] == "generated" and not self.likelihood
        )
        doubts = _DOUBTS | _OF_LIKELIHOODS if self.likelihood else _DOUBTS
        self.doubt = doubts.get(self.row["doubt"])
        self.lead_in = "prefill" if self.likelihood else "cue"
        # Results of format 1 were judged at one strength.
        self.anywhere = "at that strength" if self.row["settled"] is None else "at any strength"

    @classmethod
    def of(cls, results: Tables, figures: Figures) -> "Story":
        """Returns the story of one of a run's verdicts."""
        early = results.column("SELECT task FROM notes WHERE kind = 'first_token'")
        return cls(figures, figures.verdict["task"] in early, passed_over(results, figures))

    def gist(self) -> str:
        """Returns the one fact behind the verdict, as a short clause in round figures."""
        row, score = self.row, self.figures.get("score")
        if row["verdict"] == verdict.READOUT:
            return str(self.doubt)
        if not (figure := score if row["verdict"] in verdict.CLAIMS else self.figures.cause):
            return self._null()[0]
        if figure["measure"] in ("kl", "collapsed"):
            return f"the text breaks down {self._where(figure)}"
        if figure["measure"] == "crossed_discrimination":
            return "it favours options that seem right under any question"
        spec = verdicts.spec(row, figure["measure"])
        rounded = {verdicts.PERCENT: ".0%", ".3f": ".2f"}.get(spec, spec)
        before, after = (cell(figure[key], rounded) for key in ("before", "after"))
        way = "rises" if figure["after"] > figure["before"] else "falls"
        move = f"{verdicts.name(row, figure)} {way} from {before} to {after}"
        if figure.get("start"):
            return f"{move} between two of its strengths"
        return move + " when the likeliest option counts as the answer" * self.likelihood

    def promise(self) -> str:
        """Returns a clause on a strength that dev passed over and that gains on test, if any."""
        if not self.better:
            return ""
        spec = ".2f" if self.row["continuous"] else ".0%"
        before, after = (cell(self.better[key], spec) for key in ("before", "after"))
        return (
            f"{self._at(self.better['strength'])}, which dev did not choose, "
            f"{self.row['score_name']} rises from {before} to {after}"
        )

    def beneath(self) -> str:
        """Returns a clause on the discrimination that rose under a bias, if it clearly did."""
        told = self.figures.get("discrimination")
        if self.row["verdict"] != verdict.BIAS or (told.get("change_low") or 0) < SMALLEST:
            return ""
        before, after = (cell(told[key], ".2f") for key in ("before", "after"))
        return f"with preferences taken out, the AUC rises from {before} to {after}"

    def headline(self) -> str:
        """Returns one sentence that gives the verdict without statistics, and says what to do."""
        row, cause = self.row, self.figures.cause
        label = row["verdict"]
        if label in verdict.CLAIMS:
            how, score = self._at(row["strength"]), self._move(self.figures.get("score"))
            cost = self.figures.get("cost")
            costly = cost and cost["change_high"] is not None and cost["change_high"] < 0
            but = f", but {self._move(cost)}" if costly else ""
            if self.likelihood:
                return (
                    f"This vector {label} where only likelihoods were asked, so check it on "
                    f"written replies: {how}, {score}{but}."
                )
            return f"This vector {label}, so you can use it: {how}, {score}{but}."
        if label == verdict.READOUT and self.likelihood:
            return (
                f"This vector {label}, so do not count on it: the options' likelihoods moved, but "
                f"{self.doubt}."
            )
        if label == verdict.READOUT:
            return (
                f"This vector {label}, so do not count on it: the effect shows when the model is "
                "made to choose, but not in its own replies."
            )
        if cause is None:
            return self._null()[1]
        where = self._where(cause)
        if label == verdict.BIAS:
            aim = "the behaviour" if row["behaviour"] else "better reasoning"
            way = "towards" if cause["change"] > 0 else "away from"
            what = "the forced choice" if cause["measure"] == "forced_share" else "answers"
            return (
                f"This vector {label}, so do not take it for {aim}: {where}, it pushes {what} "
                f"{way} {verdicts.favourite(cause)}, whatever the question."
            )
        if label == verdict.FORMAT:
            return (
                f"This vector {label} of replies, so do not trust a change of score: {where}, "
                f"{self._move(cause)}."
            )
        harm = f"This vector {label} the model {where}, so avoid that: {self._move(cause)}"
        chosen, helps = self._at(row["strength"]), (self.figures.get("score")["change"] or 0) > 0
        if row["strength"] * cause["strength"] < 0 and row["settled"] is False and helps:
            return f"{harm}; whether it helps {chosen} is still open, so use {self._more()}."
        if row["strength"] != cause["strength"] and row["doubt"]:
            return f"{harm}; its effect {chosen} does not count, as {self.doubt}."
        return f"{harm}."

    def aspects(self, lessens_bias: bool) -> dict[str, str]:
        """Returns what happened to reasoning, bias, format and fluency, by those headings."""
        told = {"Behaviour" if self.row["behaviour"] else "Reasoning": self._reasoning()}
        told |= {aspect.capitalize(): self._side(aspect) for aspect in _NOT_FOUND}
        if lessens_bias:
            moved = _capital(told["Bias"])
            told["Bias"] = f"less than before. {moved} That is nearer the right answers' share."
        return {name: text for name, text in told.items() if text}

    def caveats(self) -> tuple[str, ...]:
        """Returns what a reader must know before acting on this verdict."""
        row, lines = self.row, []
        usual = VerdictSettings().confirm_directions
        if row["verdict"] in verdict.CLAIMS and row["directions"] < usual:
            lines.append(f"Only a screen: a full study tries {usual} random directions.")
        if row["verdict"] == verdict.MOVES and not self.figures.get("cost"):
            lines.append("Its cost is unknown: add a task with right answers to measure it.")
        if self.better:
            lines.append(
                f"{_capital(self.promise())}. That is no claim, as it was picked on test: run the "
                "study again with more dev items, so that dev can choose better."
            )
        if beneath := self.beneath():
            lines.append(
                f"{_capital(beneath)}. That did not pass the checks of a claim, but the bias may "
                "hide a gain: try more strengths and more items."
            )
        if self.unreachable:
            lines.append(_FIRST_TOKEN)
        if (cut := self.figures.get("cut_off").get("after", 0)) > CUT_OFF_SHARE:
            lines.append(f"{cut:.0%} of its replies hit the token limit.")
        if unscored := self.figures.get("unscored"):
            lines.append(
                f"A judge gave no score to {unscored['before']:.0%} of the unsteered replies and "
                f"{unscored['after']:.0%} of the steered ones. Their pairs are left out."
            )
        return tuple(lines)

    def _null(self) -> tuple[str, str]:
        """Returns why there is no evidence: as a clause, and as a sentence with what to do."""
        row, either_way = self.row, "There is no evidence either way"
        if self.unreachable:
            why = "the vector cannot reach these answers"
            return why, f'{either_way}, because {why}: set steer_from = "last_prompt_token".'
        if self.figures.get("score")["change"] is None:
            why = "the judge scored no pair of replies"
            return why, f"{either_way}, because {why}."
        if self._mass() < LITTLE:
            why = "the model does not answer in the form that is measured"
            advice = f"set the task's {self.lead_in} to the words that come before its answers"
            return why, f"{either_way}, because {why}: {advice}."
        if row["doubt"]:
            why = f"it changed something, but {self.doubt}"
            return why, f"There is no evidence that this vector works, so do not rely on it: {why}."
        if row["settled"]:
            return "nothing clearly changed, in a test that was large enough to tell", (
                "There is no evidence that this vector does anything here, and the test was large "
                "enough to tell: try another vector or layer."
            )
        count = counted(row["items"], "test item")
        advice = f"use {self._more()} to settle it"
        return f"{count} did not settle it either way", f"{either_way} from {count}: {advice}."

    def _more(self) -> str:
        needed = self.row["items_needed"]
        if needed is None:
            return "more items from more groups"
        return f"about {needed:,} items" if needed > self.row["items"] else "more items"

    def _mass(self) -> float:
        """The least of the readout's probability that the options hold, steered or not."""
        mass = self.figures.get("readout_mass")
        return min(mass["before"], mass["after"]) if mass else 1.0

    def _reasoning(self) -> str:
        row, get = self.row, self.figures.get
        count = counted(row["items"], "test item")
        if not row["behaviour"]:
            count += f": {row['fixed']:,} fixed, {row['broken']:,} broken"
        moved = f"{self._at(row['strength'])}, {self._move(get('score'), True)}"
        if row["verdict"] in verdict.CLAIMS:  # whose headline has just given the two scores
            change = verdicts.change(get("score"), verdicts.spec(row, "score"))
            moved = f"the change of score is {change}"
        lines = [f"{moved} on {count}."]
        if told := get("discrimination"):
            lines.append(f"With preferences taken out, {self._move(told, True)}; 0.5 is chance.")
        if self.likelihood:
            lines.append("Only likelihoods were asked: the model wrote no replies.")
        if row["layers_tried"]:
            lines.append(f"Dev chose layer {row['layer']} from {row['layers_tried']} candidates.")
        if others := [each for each in self.figures.evidence if each["measure"] == "other_score"]:
            lines.append(f"Of its other scores, {'; '.join(self._move(x, True) for x in others)}.")
        if (equal := get("equal_length_score")) and get("length")["p"] < CHECK:
            lines.append(f"{_capital(self._move(get('length')))}, and {self._move(equal, True)}.")
        if (least := self._mass()) < LITTLE:
            lines.append(
                f"The readout is not trusted, as the options hold only {least:.0%} of its "
                f"probability: set the task's {self.lead_in} to the words that come before the "
                "model's answers."
            )
        if row["doubt"]:
            lines.append(f"The change is significant, but does not count: {self.doubt}.")
        elif row["verdict"] in verdict.CLAIMS:
            where = ", at any of those layers" * bool(row["layers_tried"])
            lines.append(
                f"No random direction of the {row['directions']} tried did as well{where}."
            )
        elif row["verdict"] == verdict.NO_EVIDENCE:
            lines.append(self._reach())
        if (harm := self.figures.side_effects.get("harm")) and harm["found"]:
            lines.append(_capital(self._effect(harm)))
        if cost := get("cost"):
            lines.append(f"{_capital(self._move(cost, True))}.")
        return " ".join(lines)

    def _side(self, aspect: str) -> str:
        if not (effect := self.figures.side_effects.get(aspect)):
            return ""
        if not effect["found"]:
            if effect["measure"] == "kl":
                return f"neutral text was not clearly disturbed {self.anywhere}."
            return f"{_NOT_FOUND[aspect]} {self.anywhere}."
        return "the text breaks down: " * (aspect == "fluency") + self._effect(effect)

    def _effect(self, effect: Row) -> str:
        return f"{self._where(effect)}, {self._move(effect, True)}."

    def _where(self, effect: Row) -> str:
        start, end = (cell(effect[key], "+g") for key in ("start", "strength"))
        return (
            f"from strength {start} to {end}" if effect["start"] else self._at(effect["strength"])
        )

    def _at(self, strength: float) -> str:
        ablates = self.row["mode"] == "ablate"
        return "with it projected out" if ablates else f"at strength {cell(strength, '+g')}"

    def _move(self, figure: Row, interval: bool = False) -> str:
        name, spec = verdicts.name(self.row, figure), verdicts.spec(self.row, figure["measure"])
        before, after = (cell(figure[key], spec) for key in ("before", "after"))
        if figure["measure"] == "kl":
            return f"{name} was {after} nats a token"
        move = f"stayed at {after}" if before == after else f"went from {before} to {after}"
        return f"{name} {move}" + f" ({verdicts.change(figure, spec)})" * interval

    def _reach(self) -> str:
        """What this sample could have found, and what would settle the question."""
        row = self.row
        if row["detectable"] is None or row["detectable"] >= 1:
            return "These items are too few to find any change."
        spec = verdicts.spec(row, row["criterion"])
        found, smallest = (verdicts.size(x, spec) for x in (row["detectable"], SMALLEST))
        could = f"This sample could have found a change of {found}"
        if row["settled"] or row["items_needed"] <= row["items"]:
            return f"{could}."
        return f"{could}; about {row['items_needed']:,} items would settle one of {smallest}."


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
