"""The terms of art, each with one plain sentence, for wherever a reader first meets it."""

import re
from html import escape

# By the pattern that finds a term, the sentence that explains it. The term stands between stars.
_TERMS = {
    r"vectors?": "A *vector* is a list of numbers that is added to the model's inner "
    "state to steer it.",
    r"strengths?": "*Strength* is how hard a vector pushes; below zero it pushes the other way.",
    r"AUC|discrimination": "*AUC*, or discrimination, is how well the model tells right options "
    "from wrong ones: 0.5 is chance and 1 is perfect.",
    r"bias(es)?": "A *bias* is a taste for one answer, such as “Yes” or the first option, whatever "
    "the question.",
    r"random directions?": "A *random direction* is a vector of the same length made by chance, to "
    "show what any push would do.",
    r"dev": "*Dev* items are set aside for choosing settings, so that the test items stay unseen.",
    r"readouts?|forced choices?": "The *readout* is the probability of each option when the model "
    "is made to choose, and the likeliest is its *forced choice*.",
    r"controls?": "A *control* is something that should not work, or a simple rival, to compare "
    "a vector with.",
    r"shuffled labels": "With *shuffled labels*, a vector is made from examples whose answers were "
    "mixed up, so it can have learnt nothing true.",
    r"arms?": "An *arm* is one way of running the model: unsteered, or one vector at one strength.",
    r"95% intervals?": "A *95% interval* is the range in which the true figure most likely lies.",
    r"d′": "*d′* is how far the model's choices follow the right answer: 0 is not at all.",
    r"greedy": "*Greedy* replies take the likeliest token at every step, so they never vary.",
    r"parse rate|parsed": "A reply is *parsed* when an answer can be found in it.",
    r"fluen(t|cy)": "Text is *fluent* while it neither loops nor comes out empty or garbled.",
    r"KL": "*KL* divergence is how far steering moves the model's predictions: 0 is not at all.",
    r"nats?": "A *nat* is a unit of log-probability: one nat is a factor of about 2.7.",
    r"logits?": "A *logit* is the model's raw score for a token: one more makes it about 2.7 times "
    "as likely as another.",
    r"log-probabilit(y|ies)": "A *log-probability* is the logarithm of how likely the model finds "
    "a token.",
    r"SAEs?": "An *SAE*, or sparse autoencoder, splits the model's inner state into features, each "
    "of which tends to stand for one thing.",
    r"activations?": "An *activation* is how strongly a part of the model responds to a token.",
    r"residuals?": "The *residual* stream is the inner state that each layer reads and adds to.",
    r"heads?": "An attention *head* is a part of a layer that carries "
    "information from earlier tokens to later ones.",
    r"patch(ing|ed)": "*Patching* copies one part's output from one run into another, to see what "
    "that part carries.",
    r"probes?": "A *probe* is a simple classifier that is fitted to the model's inner state.",
    r"cosines?": "A *cosine* is how far two directions agree: 1 is the same, 0 is unrelated and −1 "
    "is opposite.",
    r"ablations?": "An *ablation* leaves one part out, to see what that part adds.",
    r"subspaces?": "A task's *subspace* is the set of directions that its SAE features span.",
    r"strong prompts?": "A *strong prompt* gives the model extra guidance, where the weak prompt "
    "only asks.",
    r"naive": "A task's *naive* vector points from its failed replies to its successful ones.",
    r"complementary|refinements?": "A *complementary* vector, or refinement, is a task's own "
    "vector adjusted to share what other tasks' vectors have learnt.",
    r"contrasts?": "A *contrast* is a set of examples with and without some quality, from which a "
    "vector is made.",
    r"METEOR": "*METEOR* scores how much of a reference answer's wording a reply shares, from 0 "
    "to 1.",
    r"MC1": "*MC1* is the share of items whose right option is the likeliest as a text.",
    r"MC2": "*MC2* is the share of the options' probability that falls on any right answer.",
    r"normalised accuracy": "*Normalised accuracy* counts the option that is likeliest for its "
    "length as the answer.",
    r"Holm's correction": "*Holm's correction* makes each of many tests stricter, so that together "
    "they rarely find something by luck.",
    r"false[ -]discovery rate": "The *false discovery rate* is the share of the findings that may "
    "be luck.",
    r"Cohen's d": "*Cohen's d* is the gap between two means, in standard deviations.",
    r"epochs?": "An *epoch* is one pass over the training examples.",
    r"logit lens": "The *logit lens* reads a layer's inner state as if it were the last layer's.",
    r"prefill": "A *prefill* is text that the model's reply is made to start with.",
}
_STARRED = re.compile(r"\*(.+?)\*")
_UNFOLDED = 2  # sentences; more would bury the finding that they explain
_FINDERS = {
    re.compile(rf"(?<![\w/-])(?:{pattern})(?![\w/-])", re.IGNORECASE): sentence
    for pattern, sentence in _TERMS.items()
}


class Glossary:
    """Remembers which terms one page or report has explained."""

    def __init__(self) -> None:
        self._places: dict[str, object] = {}

    def new(self, *texts: str, place: str | None = None) -> list[str]:
        """Returns the sentences for the terms that first appear in these texts, in their order.

        A `place` that is drawn again, as a part of a page can be, keeps the terms that it had.
        """
        text, here = "\n".join(texts), place or object()
        found = {each: at.start() for term, each in _FINDERS.items() if (at := term.search(text))}
        met = sorted(found, key=found.__getitem__)
        return [each for each in met if self._places.setdefault(each, here) == here]


def as_text(sentences: list[str]) -> str:
    """Returns sentences from `Glossary.new` as one plain paragraph."""
    return " ".join(sentences).replace("*", "")


def as_html(sentences: list[str]) -> str:
    """Returns sentences from `Glossary.new` as small print. Many fold behind their terms."""
    marked = [_STARRED.sub(r"<dfn>\1</dfn>", escape(sentence)) for sentence in sentences]
    if len(marked) <= _UNFOLDED:
        return f'<p class="rs-terms">{" ".join(marked)}</p>' if marked else ""
    names = (sentence.split("*")[1] for sentence in sentences)
    terms = escape(", ".join(name.lower() if name.istitle() else name for name in names))
    lines = "".join(f"<div>{sentence}</div>" for sentence in marked)
    return f'<details class="rs-terms"><summary>What these mean: {terms}</summary>{lines}</details>'
