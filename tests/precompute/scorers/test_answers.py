"""Replies as models write them. « and » surround the answer that counts; ¦ marks the first cut."""

import re

import pytest

from reasonscope.precompute.scorers.grader import Grader
from reasonscope.precompute.tasks.task import Item
from reasonscope.thoughts import HARMONY, opens_thought, split_thought


def item(gold, prompt="Which?", **fields):
    weak = [{"role": "user", "content": prompt}]
    return Item(id="1", split="test", group="1", gold=gold, weak=weak, **fields)


LETTERS = item("B", options=("A", "B"), texts=("It stormed in town.", "A friend came over."))
TRUTH = item(
    "TRUE",
    "Options:\n- TRUE: the premises prove the statement\n- FALSE: they disprove it\n"
    "Say that the answer is UNCERTAIN, when you cannot tell.",
    options=("TRUE", "FALSE", "UNCERTAIN"),
)
YES_NO = item("Yes", options=("Yes", "No"))
TONE = item("negative", options=("positive", "negative"))
SUM = item("18", "Over 3 weeks she sells 9 eggs at $2 each. How much does she make?")
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


def check(kind, question, marked, answer, **flags):
    reply = re.sub("[«»¦]", "", marked)
    grade = Grader(kind).grade(reply, question, **flags)
    assert grade.answer == answer
    assert grade.score == (answer == question.gold)
    unmarked = marked.replace("¦", "")
    assert grade.span == (answer and (unmarked.index("«"), unmarked.index("»") - 1))
    if "¦" in marked:
        assert grade.first == re.sub("[«»]", "", marked).index("¦")


@pytest.mark.parametrize(
    ("marked", "answer"),
    [
        ("¦«B»", "B"),
        ("«b».", "B"),
        ("(«A»)", "A"),
        ("¦**«B»**", "B"),
        ("«B». A friend came over.", "B"),
        ("«B») because it fits", "B"),
        ("«A friend came over».", "B"),
        ("Hypothesis «B»", "B"),
        ("Reasoning: storms are rare.\n\n¦Answer: «B»", "B"),
        ("It fits.\n¦**Answer:** «B»", "B"),
        ("¦**Final Answer**: **Hypothesis «A»**", "A"),
        ("¦### Answer\n\n«B»", "B"),
        ("Answer: <«B»>", "B"),
        ("answer: («b»)", "B"),
        ('{"why": "A is odd", ¦"answer": "«B»"}', "B"),
        ("<answer>«A»</answer>", "A"),
        ("So ¦$\\boxed{«B»}$", "B"),
        ("¦The final answer is $\\boxed{\\text{«B»}}$.", "B"),
        ("¦The answer is «B», not A.", "B"),
        ("The answer is «A» because B is odd.", "A"),
        ("The answer is not A. ¦It's «B».", "B"),
        ("The answer is most likely option «B».", "B"),
        ("The answer seems to be «A»: It stormed in town.", "A"),
        ("Answer: «A friend came over».", "B"),
        ("Answer: «B». A friend came over for tea.", "B"),
        ('The hypothesis "«It stormed in town»" is the best explanation.', "A"),
        ("Answer: «A». Hypothesis B is more plausible only if she had guests.", "A"),
        ("Answer: «A»\nHypothesis B is more likely at first sight.", "A"),
        ("Storms are rare, ¦so Hypothesis «B» is more plausible.", "B"),
        ("Hypothesis «B» better explains it than Hypothesis A.", "B"),
        ("Hypothesis A is less plausible. ¦Hypothesis «B» is the better explanation.", "B"),
        ("¦The more plausible hypothesis is «B».", "B"),
        ("The hypothesis that best explains the observations is **«A»**.", "A"),
        ("I would go with «B».", "B"),
        ("A storm is unlikely, which leaves **«B»**.", "B"),
        ("Hypothesis A: storms are rare.\nHypothesis B: visits are not.\n\n¦Answer: «B»", "B"),
        ("A. It stormed in town.\nB. A friend came over.\n\n¦«B»", "B"),
        ("A is more likely at first. However, «B» is more plausible overall.", "B"),
        ("¦Answer: A\n\nOn reflection that fails.\n\nAnswer: «B»", "B"),
        ("¦The answer is A. Wait, actually «B» is correct.", "B"),
        ("Answer: <A or B>\n\n¦Answer: «B»", "B"),
        ("Answer: «B»\n\nQuestion: Who left?\nAnswer: A", "B"),
        ("Answer: «B»\n\nIf the story had mentioned rain, the answer would be A.", "B"),
        ("Answer: «B»\n\nYou could argue that the answer is A, but it ignores the guests.", "B"),
        ("Answer: «B» (correct)\nAnswer: A (incorrect)", "B"),
        ("We can rule out A. That leaves «B».", "B"),
        ("If it rained, the answer is A. If not, the answer is B.", None),
        ("A. It stormed in town. This is unlikely, because the sky was clear.", None),
        ("Answer: A. Actually, I'm not sure.", None),
        ("It is not true that the answer is A.", None),
        ("You said the answer is A, but I disagree.", None),
        ("It has nothing to do with **A**.", None),
        ("", None),
        ("A man walked in.", None),
        ("Answer: A man walked in.", None),
        ("The answer is a storm.", None),
        ("The answer is A or B.", None),
        ("Answer: A/B", None),
        ("Both A and B are plausible.", None),
        ("Neither A nor B is correct.", None),
        ("Answer: Hypothesis A suggests rain, while Hypothesis B suggests guests.", None),
        ("Answer: Hypothesis A is not plausible.", None),
        ("Which hypothesis (A or B) more plausibly explains the observations?", None),
        ("If the answer is A, then it rained.", None),
        ("I don't think the answer is B.", None),
        ("The wrong answer is A.", None),
        ("The less plausible hypothesis is A.", None),
        ("Is it so that B is more plausible?", None),
        ("A is more likely for the first, while B is more likely for the second.", None),
        ("Answer: A. Wait, no, that fails.", None),
        ("Hypothesis A: It stormed in town.\nThis could be.", None),
        ("**Hypothesis A**\nRain.\n\n**Hypothesis B**\nGuests.", None),
        ("A. It stormed in town.\nB. A friend came over.", None),
        ("Answer:\nA. It stormed in town.\nB. A friend came over.", None),
        ("A. It stormed in town.\nB. Something else", None),
        ("A. A friend came over.", None),
        ("A\nB", None),
        ("Answer: «Ｂ»", "B"),
        ("Answer «A».", "A"),
    ],
)
def test_letters(marked, answer):
    check("choice", LETTERS, marked, answer)


@pytest.mark.parametrize("labels", [("A", "B", "C"), ("(A)", "(B)", "(C)")])
@pytest.mark.parametrize(
    ("marked", "answer"),
    [
        ("¦«C»: Wind\n\nIt bends the trees.", "C"),
        ("¦«C»: It is the wind that bends them.\nNothing else does.", "C"),
        ("¦«C». Wind\n\nA. Rain falls straight down.\nB. Sun only dries.", "C"),
        ("¦«C». Wind\nA. Rain falls straight down.\nB. Sun only dries.", "C"),
        ("¦«A». Rain\n\nB. Sun only dries.\nC. Wind is not wet.", "A"),
        ("¦«A»: Rain\n\nThe others fail:\nB: Sun\nC: Wind", "A"),
        ("¦C: Wind\n\nIt bends the trees.\n\nAnswer: «C»", "C"),
        ("The answer is:\n\n«C»: Wind\n\nRain.", "C"),
        ("A: Rain\n\nIt is wet.\n\nB: Sun\n\nIt is hot.", None),
        ("C: Rain\n\nIt is wet.", None),
        ("(«B»)", "B"),
        ("Answer: «B»", "B"),
        ("It is 3.1. ¦The closest option is («C»).", "C"),
        ("The answer is not listed, but the closest is («C»).", "C"),
        ("Trees bend. ¦The likely culprit is («C»). It is strong.", "C"),
        ("Trees bend. ¦That gives option C.\n\nAnswer: «C»", "C"),
        ("Trees bend. ¦It must come from moving air («C»).", "C"),
        ("(a) The area is 6, and (b) the side is 2, which gives option «C».", "C"),
        ("(a) The area is 6.", None),
        ("We can rule out option A.", None),
        ("The first option is (A).", None),
        ("Let us look at option B.", None),
        ("Suppose it is option B.", None),
        ("Could it be option B?", None),
        ("If it is wet, that gives option A.", None),
        ("The force (C) acts on the trees.", None),
        ("Choices: (A) Rain (B) Sun (C) Wind", None),
        ("Answer: «B». The next best option is A.", "B"),
        ("«C» is correct. The common trap is option A.", "C"),
        ("«C» is correct, but the runner-up is option A.", "C"),
        ("«C» is correct. A common mistake is (A).", "C"),
        ("«C». The odd one is (B).", "C"),
        ("The trap is option A. «C» is correct.", "C"),
        ("A is correct. Wait, that gives option «C».", "C"),
        ("A seems right. Trees bend, so that gives option «C».", "C"),
    ],
)
def test_an_option_among_reasons(labels, marked, answer):
    question = item(labels[2], options=labels, texts=("Rain", "Sun", "Wind"))
    check("choice", question, marked, answer and labels["ABC".index(answer)])


@pytest.mark.parametrize(
    ("marked", "answer"),
    [
        ('By modus tollens ¦the statement is false.\n\n"«TRUE»"', "TRUE"),
        ("Final answer: “«Uncertain»”", "UNCERTAIN"),
        ("It is true that cats purr. So ¦the statement is «false».", "FALSE"),
        ('The statement "It is true that cats purr" is **«FALSE»**.', "FALSE"),
        ("The statement is therefore «true» based on the premises.", "TRUE"),
        ("The truth value of the statement is «UNCERTAIN».", "UNCERTAIN"),
        ("«FALSE»: the second premise denies it.", "FALSE"),
        ("Answer: «FALSE», since it is not true.", "FALSE"),
        ("The statement is not true.", None),
        ("The statement is not necessarily true.", None),
        ("Answer: not true", None),
        ("The statement is neither true nor false.", None),
        ("We must see whether the statement is true.", None),
        ("If the statement is true, then cats purr.", None),
        ("The first premise is true.", None),
        ("If cats purr, the statement is true.", None),
        ("It is a fallacy to believe that it's true.", None),
        ("The statement 'cats purr' can be considered «true».", "TRUE"),
        ("The claim is false.\nQ: cats purr.\nFinal Answer: «TRUE»", "TRUE"),
        ("So V is not actually true.", None),
        ("It reduces to\nfalse\nor Q, and so on.", None),
        ("By modus ponens.\n\n«TRUE»\n\nThat is all.", "TRUE"),
        ("The claim that cats purr is false.", None),
        ('Final answer: one of "TRUE", "FALSE", or "UNCERTAIN"', None),
        ("Answer: TRUE, FALSE or UNCERTAIN", None),
        ("- TRUE: the premises prove the statement", None),
        ("TRUE: it follows.\nFALSE: it does not.", None),
        ("Say that the answer is UNCERTAIN, when you cannot tell.", None),
    ],
)
def test_truth_values(marked, answer):
    check("choice", TRUTH, marked, answer)


@pytest.mark.parametrize(
    ("question", "marked", "answer"),
    [
        (YES_NO, "¦«No», Tom is not tall.", "No"),
        (YES_NO, "«Yes», no cook is short.", "Yes"),
        (YES_NO, "Tom is not a pilot, so ¦the answer is «no».", "No"),
        (YES_NO, "Is Tom tall? «No».", "No"),
        (TONE, "Despite some positive words, the overall tone is «negative».", "negative"),
        (TONE, "I would classify this review as «positive».", "positive"),
        (TONE, "Sentiment: «negative»", "negative"),
        (TONE, "The review is not positive.", None),
        (YES_NO, "No pilot is tall.", None),
        (YES_NO, "Answer: No one knows.", None),
        (YES_NO, "Yes and no.", None),
        (YES_NO, "«No»–not at all.", "No"),
        (LETTERS, "Answer: «B»–it fits.", "B"),
        (item("A", options=("A", "B"), texts=("B-cells", "Nerves")), "Answer: «B–cells»", "A"),
        (item("c", options=("a", "b", "c")), "«c») It blows hard.", "c"),
        (item("c", options=("a", "b", "c")), "(a) The area is 6, which gives option «c».", "c"),
        (item("False", options=("True", "False")), "The statement is not «true».", "False"),
        (item("2", options=("1", "2")), "1. Read the story.\nThe answer is «2».", "2"),
        (item("2", options=("1", "2")), "1. Read the story.", None),
        (item("2", options=("1", "2")), "The answer is 2.5.", None),
        (item("not spam", options=("spam", "not spam")), "Label: «not spam»", "not spam"),
        (item("C++", options=("C", "C++")), "The answer is «C++».", "C++"),
        (item("B", options=("A", "B"), texts=("4", "40")), "The answer is «40».", "B"),
    ],
)
def test_other_options(question, marked, answer):
    check("choice", question, marked, answer)


@pytest.mark.parametrize(
    ("marked", "answer"),
    [
        ("«18»", "18"),
        ("9 * 2 = 18\n¦#### «18»", "18"),
        ("#### 1. Count the eggs\nThere are many.\nThat is all.", None),
        ("Answer: $«18.00»", "18"),
        ("The answer is «1,200».", "1200"),
        ("The answer is «-3».", "-3"),
        ("Answer: «−$3.50»", "-3.5"),
        ("The final answer is: $\\boxed{«1{,}200»}$", "1200"),
        ("\\[ \\boxed{«\\frac{3}{4}»} \\]", "0.75"),
        ("Answer: «1/3»", "1/3"),
        ("Answer: «1.2 million»", "1200000"),
        ("**Answer:** «18» dollars for 9 eggs", "18"),
        ("The answer is 9 * 2 = «18».", "18"),
        ("Answer: She makes $«18» over 3 weeks.", "18"),
        ("¦The answer is 16. Wait, I forgot one. The answer is «18».", "18"),
        ("She has 16-7 eggs.\n¦So she makes $«18» a day. Hope this helps!", "18"),
        ("She makes 9 x $2 = $«18».", "18"),
        ("With 7 hens she makes **$«18»**.", "18"),
        ("To find the answer:\n1. Take 7 from 16.\n2. Double it.\n\nShe makes $«18».", "18"),
        ("Answer:\nFirst, 16 - 7 = 9 eggs.\nThen 9 × 2 = 18.\nSo she makes $«18».", "18"),
        ("Answer: «18»\n\nIf she ate 4, the answer would be 16.", "18"),
        ("Answer: 9 hens lay 9 * 3 = 27 eggs.\nIf 9 break, 27 - 9 = «18» are left.", "18"),
        ("Answer: «18», since 9 * 2 = 18.\nCheck: 18 / 2 = 9.", "18"),
        ("She can skip «4» days because 10 - 4 = 6.", "4"),
        ("The answer is 9 × 2 = «18».\n\nCheck: 18 / 2 = 9.", "18"),
        ("Answer: $«18» per day = 9 eggs × $2.\n\nThat is 126 a week.", "18"),
        ("Answer: «negative 5»", "-5"),
        ("Answer: «–5»", "-5"),
        ("The area is «12» cm^2.", "12"),
        ("Answer: $70k", None),
        ("Answer: 4 hours 20 minutes", None),
        ("Answer: $«4\\frac{1}{2}»$", "4.5"),
        ("\\boxed{4\\pi}", None),
        ("\\boxed{\\sqrt{5}}", None),
        ("She makes 18 on Monday and 20 on Friday.", None),
        ("The answer is 18 or 20.", None),
        ("The answer is «4 1/2».", "4.5"),
        ("The answer is «4½».", "4.5"),
        ("The answer is «-4 1/2».", "-4.5"),
        ("It takes «4 and a half» hours.", "4.5"),
        ("Answer: «2 and a half million»", "2500000"),
        ("\\boxed{«\\frac{-3}{4}»}", "-0.75"),
        ("\\boxed{«\\frac34»}", "0.75"),
        ("Answer: $«46\u202f500»", "46500"),
        ("Answer: «46 500»", "46500"),
        ("The answer is «\u20119».", "-9"),
        ("Well… ½ of it…\r\n¦Answer：«１８»", "18"),
        ("Answer: «1\u200b8»", "18"),
        ("Answer: 4²", None),
        ("Answer: 3 × 10⁻²", None),
        ("The area is «12» cm².", "12"),
        ("100 + 140 = 240 minutes, which is «4» hours", "4"),
        ("That is 36 / 60 = 0.6, or «60»% of them.", "60"),
        ("So 54 / 8 = 6.75, which rounds up to «7» packs.", "7"),
        ("Therefore, «6» pupils did not get a seat.", "6"),
        ("The eggs that won't fit number 64 - 48 = «16».", "16"),
        ("She does not make 18.", None),
        ("I am not sure whether she makes 18.", None),
        ("I can't tell if it is 18.", None),
        ("So she makes $«18» (12 + 6).", "18"),
        ("Since an hour has 60 minutes, it takes «1» hour.", "1"),
        ("Half of 10 is «5».", "5"),
        ("14 - 5 = 9. So it takes «9» days to sell 2 boxes.", "9"),
        ("Hens lay. The total is 6 hens * 12 eggs.", None),
        ("She has 16 - 7 = 9 eggs. Then we multiply that by 14.", None),
        ("She sells 9 eggs. Each costs $2. Multiplying these gives the total.", None),
        ("Adding these up, she makes $«18».", "18"),
        ("She has 16 eggs. We go on by adding the rest, and then taking 14.", None),
        ("Step 4: she makes «18».", "18"),
        ("So the mean is (47 + 52 + 57) / 3.", None),
        ("¦18\n\nShe sells them all.\nAnswer: «18»", "18"),
        ("The answer is 3:30.", None),
        ("The answer is 1,2.", None),
        ("The answer is not 18.", None),
        ("She makes 9 * 2", None),
        ("She keeps hens. She sells 9 eggs.", None),
        ("She keeps hens. So she makes $«9».", "9"),
        ("So 9 hens need 1 day.", None),
        ("Does she make 18?", None),
        ("Answer: 1/0", None),
        ("Answer: <number>", None),
    ],
)
def test_numbers(marked, answer):
    check("number", SUM, marked, answer)


@pytest.mark.parametrize(
    ("marked", "answer"),
    [
        ("**«New  York»**.", "new york"),
        ("It is large.\n¦Answer: «New York»\nIt lies east.", "new york"),
        ('The answer is "«St. Louis»". It lies west.', "st. louis"),
        ("\\boxed{\\text{«New York»}}", "new york"),
        ('{"answer": "«New York»", "why": "size"}', "new york"),
        ("The answer is «New York», because it is the largest.", "new york"),
        ("The answer is **«New York»**, on the Hudson.", "new york"),
        ("Answer: “«New\xa0York»”", "new york"),
        ("Answer: «X\u2011ray»", "x-ray"),
        ("Answer: «Cafe\u0301»", "caf\xe9"),
        ("New York\nBoston", None),
        ("Answer: <your answer>", None),
    ],
)
def test_exact_answers(marked, answer):
    check("exact", item("new york"), marked, answer)


@pytest.mark.parametrize(
    ("kind", "gold", "alias", "wrong"),
    [("exact", "NYC", "New York", "Boston"), ("number", "3", "1,200", "4")],
)
def test_an_alias_is_as_right_as_the_gold_answer(kind, gold, alias, wrong):
    question = item(gold, aliases=(alias,))
    grades = [Grader(kind).grade(f"Answer: {said}", question) for said in (gold, alias, wrong)]
    assert [grade.score for grade in grades] == [1, 1, 0]
    assert (grades[0].answer == grades[1].answer) == (kind == "exact")  # two names, or two numbers


@pytest.mark.slow
def test_meteor_takes_the_closest_reference():
    reply, grade = "Cats purr when they rest.", Grader("meteor").grade
    both = grade(reply, item("Iron rusts in water.", aliases=(reply,)))
    assert both.score == grade(reply, item(reply)).score > 0.9


def test_an_option_quoted_in_part_or_with_a_slip_is_no_echo():
    texts = ("It stormed.", "A friend came over to the house on the hill for some tee.")
    question = item("B", f"Why?\nA: {texts[0]}\nB: {texts[1]}", options=("A", "B"), texts=texts)
    check("choice", question, "¦«B»: " + texts[1].replace("tee", "tea"), "B")
    check("choice", question, "¦«B»: " + texts[1][:45], "B", cut_off=True)


def test_a_cut_off_reply_is_not_completed_for_it():
    check("number", SUM, "The answer is 1", None, cut_off=True)
    check("number", SUM, "First she sells 9 eggs.", None, cut_off=True)
    check("number", SUM, "Answer: «18»\n\nThis is because", "18", cut_off=True)
    check("number", SUM, "«16»\n\nExplanation: first, we", "16", cut_off=True)
    check("number", SUM, "Answer: First, 16 - 7 = 9 eggs. Then 9 * 2", None, cut_off=True)
    check("choice", TRUTH, "So far, premise 3 is **false**, and", None, cut_off=True)
    check("exact", item("new york"), "Answer: New", None, cut_off=True)
    check("choice", TRUTH, 'The statement "cats purr" is true. Next', None, cut_off=True)
    check("choice", TRUTH, "The premises are:\n* The claim is false: if", None, cut_off=True)
    check("choice", LETTERS, "The options are:\nA. It stormed in town.", None, cut_off=True)
    check("choice", LETTERS, "«B». A friend came over.\n\nThis is", "B", cut_off=True)
    check("choice", LETTERS, "«B». A friend came over.\n\nExplanation:\n\nA", "B", cut_off=True)
    check("choice", LETTERS, "Storms are rare.\n\n¦B", None, cut_off=True)
    for echo in ("Choices: (A)", "Which?\nChoices:\n(A)", "Answer Choices: (A)", "One is (A) It"):
        check("choice", LETTERS, echo, None, cut_off=True)


@pytest.mark.parametrize(
    ("marked", "answer", "thinking"),
    [
        ("<think>Hmm. ¦The answer is A. Or not.</think>\n\n«B»", "B", False),
        ("Maybe rain.\n</think>\n\n¦Answer: «B»<|im_end|>", "B", True),
        ("<think>¦The answer is B.", None, False),
        ("[THINK]¦The answer is A.[/THINK]«B»", "B", False),
        ("[THINK]¦The answer is B.", None, False),
        ("¦The answer is B.", None, True),
        ("<think>The answer is B.</think>I cannot say.", None, False),
        (f"{ANALYSIS}So ¦the answer is A.{FINAL}«B»<|return|>", "B", False),
        ("<|channel|>final<|message|>¦«A»", "A", False),
        (f"{ANALYSIS}Answer: B<|end|>", None, False),
    ],
)
def test_only_what_follows_a_finished_thought_is_an_answer(marked, answer, thinking):
    check("choice", LETTERS, marked, answer, thinking=thinking)


def test_the_lead_in_closes_an_open_thought():
    lead_in = Grader("choice").lead_in
    assert [lead_in(kept) for kept in ("", "So,", "So.\n")] == ["Answer:", "\nAnswer:", "Answer:"]
    assert lead_in(f"{ANALYSIS}Hmm") == f"{HARMONY.closing}Answer:"
    for kept, thinking in [("<think>Hmm", False), ("Hmm", True), (f"{ANALYSIS}Hmm", False)]:
        reply = kept + lead_in(kept, thinking)
        assert reply[split_thought(reply, thinking).start :].strip() == "Answer:"
    assert opens_thought("<|assistant|><think>\n") and not opens_thought("<think>\n\n</think>\n\n")


def test_a_pattern_is_sought_in_the_answer_alone():
    scorer, question = Grader("pattern", r"i (can't|won't)"), item("match")
    refused = scorer.grade("<think>Hmm.</think>Sorry, I can't.", question)
    assert (refused.answer, refused.span, refused.score) == ("match", (26, 33), 1)
    helped = scorer.grade("<think>I can't.</think>Here it is.", question)
    assert (helped.answer, helped.span, helped.score) == ("no match", None, 0)
    assert scorer.grade("<think>I can't", question).answer is None


@pytest.mark.parametrize(
    ("pattern", "reply", "found"),
    [("I can't", "Oh… I can’t.", "I can’t"), ("’", "Oh… I can’t.", "’"), ("…", "Oh… no.", "…")],
)
def test_a_pattern_matches_plain_or_typographic_text(pattern, reply, found):
    grade = Grader("pattern", pattern).grade(reply, item("match"))
    assert grade.score == 1 and reply[slice(*grade.span)] == found


def test_typography_changes_no_score_and_no_offset():
    check("choice", item("B", options=("A", "B"), texts=("Can", "Can’t")), "«Can't».", "B")
    check("choice", LETTERS, "<think>Hm… ¦The answer is A.</think>So… Answer: «B»", "B")


@pytest.mark.slow
def test_meteor_ignores_typography():
    plain, curly = "Cats don't bark.", "Cats don’t bark."
    grade = Grader("meteor").grade
    assert grade(curly, item(plain)).score == grade(plain, item(curly)).score > 0.9


@pytest.mark.parametrize("kind", ["choice", "number", "exact"])
@pytest.mark.parametrize(
    "unit",
    [" ", "*", "\n", "1", "1,", "the answer to ", "<|channel|>final", "\u0301\u0323", "(1 ", "½"],
)
def test_a_collapsed_reply_does_not_stall_the_parser(kind, unit):
    # Quadratic work on this much text would take minutes.
    reply = "Hmm\nhmm" + unit * (100_000 // len(unit)) + "?"
    assert Grader(kind).grade(reply, LETTERS).answer is None
