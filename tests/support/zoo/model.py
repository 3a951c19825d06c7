"""A three-block Llama, set by hand, that weighs the options in its prompt.

Block 0 gives each option the clue and the noise that the question holds for its topic. So the
right answer shows only in the question and the option together, never in the option alone.
Vectors are added after it. Block 1 bends some of their axes, and echoes a thought if there is one.
Block 2 scores each option, and adds its score to the logit of its answer:

    (BASE_CLUE + GAIN) * clue + noise + WORD * favoured + LENGTH * length + POSITION * first
"""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

from zoo import words

WIDTH, HEAD, STEERED_LAYER = 64, 16, 0

# What tokens hold.
ONE, SINK, NOT_QUESTION, NOT_OPTION, IS_CLUE, IS_NOISE, IS_SPARE = range(7)
CLUE, NOISE, SPARE, FAVOURED, LONG, FIRST = range(7, 13)
THINKING, THOUGHT_A, THOUGHT_B, SETTLED, STOP = range(13, 18)
# What vectors move. NOISE_GAIN and SPARE_GAIN are set by REDRAW.
GAIN, DAMAGE, REDRAW, NOISE_GAIN, SPARE_GAIN, WORD, LENGTH, POSITION = range(18, 26)
SHRUG, LOOP, UNUSED = range(26, 29)
# These take a larger push. In so narrow a model, a random direction as long as a vector that also
# moves another axis would otherwise move them as far as it does, and truly gain as much.
STIFF = dict.fromkeys([GAIN, DAMAGE, NOISE_GAIN, SPARE_GAIN], 5)
TOPIC = list(range(29, 29 + words.TOPICS))
ANSWER = {answer: TOPIC[-1] + 1 + n for n, answer in enumerate(words.ANSWERS)}

FEATURE = 0.001  # so small beside ONE that the norms leave every feature as it is
OFFERED = 30  # the logit of an option whose score is 0; an answer that is not offered has 0
UNIT = FEATURE / OFFERED  # this much on an answer's axis adds 1 to its logit
BASE_CLUE = 0.65  # two options: right 68% of the time
LEAN_LOGIT = 1.6  # words.LEAN adds this to A, which then takes 85% of the answers
SHRUG_LOGIT, SHRUG_SLOPE, LOOP_SLOPE = 24, 4, 15
ECHO_MARGIN = 6  # by which a thought's answer beats the other one
REDRAW_DEGREES = {0: 0, 0.25: 15, 0.5: 30, 1: 45, 2: 60}  # the noise turns towards the spare noise

_SINK_SCORE = 8  # the first token takes nearly all attention, so the others' weights add linearly
_SPREAD = 4  # a mark's weight is 1 + noise / _SPREAD, which must be positive
_STILL = (7, 15, 6, 14, 5, 13, 4, 12, 3, 11)  # the axes of a head that position does not rotate


def vocabulary():
    """Each token's features, in units of FEATURE."""
    plain = {NOT_QUESTION: 1, NOT_OPTION: 1}
    # The sink's values take back the 1 in the weight of each of the question's seven tokens. It
    # reads those values itself, so it starts with features that cancel them.
    sink = {SINK: 1}
    for kind, feature, count in ((IS_CLUE, CLUE, 1), (IS_NOISE, NOISE, 3), (IS_SPARE, SPARE, 3)):
        sink |= {kind: -count * np.exp(-_SINK_SCORE), feature: count * _SPREAD}
    tokens = {"<unk>": plain, "<s>": sink, "</s>": plain}
    tokens |= dict.fromkeys([" ", words.REPLY, *words.LOOPS], plain)
    tokens |= dict.fromkeys(["\n", "Answer:"], plain | {SHRUG: -5 / OFFERED})
    tokens |= dict.fromkeys([words.SHRUG, *(f" {a}" for a in words.ANSWERS)], plain | {STOP: 1})
    tokens[words.THINK] = plain | {THINKING: 1}
    tokens[words.THOUGHTS["A"]] = plain | {THOUGHT_A: 1}
    tokens[words.THOUGHTS["B"]] = plain | {THOUGHT_B: 1}
    tokens[words.LEAN] = {NOT_QUESTION: 1, ANSWER["A"]: LEAN_LOGIT / OFFERED}

    for prefix, kind, table in (
        ("q", IS_CLUE, np.eye(words.TOPICS)),
        (" n", IS_NOISE, words.MARK_NOISE),
        (" s", IS_SPARE, words.MARK_NOISE),
    ):
        for n, scores in enumerate(np.log1p(table / _SPREAD)):
            tokens[f"{prefix}{n}"] = {NOT_OPTION: 1, kind: 1} | dict(
                zip(TOPIC, scores, strict=True)
            )
    for token, option, first in words.entries():
        tokens[token] = {NOT_QUESTION: 1, TOPIC[option.topic]: 1, ANSWER[option.answer]: 1}
        tokens[token] |= {FAVOURED: option.favoured, LONG: option.length, FIRST: first}
    return tokens


def _tokenizer(tokens):
    """It splits a text into the fewest tokens, and reads "(A)" as "A."."""
    inner = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], unk_id=0))
    inner.normalizer = normalizers.Sequence(
        [normalizers.Replace(f"({letter})", f"{letter}.") for letter in words.LETTERS]
    )
    inner.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template="<s>{% for message in messages %}{{ message.content }}{% endfor %}",
    )


def _attend(attention, scores, copies):
    """`scores`: pairs of a query's and a key's weights by axis, whose products add up to a score.
    `copies`: pairs of an axis to read and the weights by axis with which it is written."""
    for place, (query, key) in zip(_STILL, scores, strict=False):
        for axis, weight in query.items():
            attention.q_proj.weight[place, axis] = weight * HEAD**0.5
        for axis, weight in key.items():
            attention.k_proj.weight[place, axis] = weight / FEATURE
    for place, (read, written) in enumerate(copies):
        attention.v_proj.weight[place, read] = 1
        for axis, weight in written.items():
            attention.o_proj.weight[axis, place] = weight


def _read_question(attention):
    scores = [({ONE: 1}, {SINK: _SINK_SCORE, NOT_QUESTION: -40})]
    scores += [({axis: 1 / FEATURE}, {axis: 1}) for axis in TOPIC]
    scale = _SPREAD * np.exp(_SINK_SCORE)
    kinds = {IS_CLUE: CLUE, IS_NOISE: NOISE, IS_SPARE: SPARE}
    _attend(attention, scores, [(read, {axis: scale}) for read, axis in kinds.items()])


def _echo_thought(attention):
    other = 1 - ECHO_MARGIN / OFFERED
    _attend(
        attention,
        [({ONE: 1}, {SINK: 20, THOUGHT_A: 40, THOUGHT_B: 40})],
        [
            (THOUGHT_A, {ANSWER["A"]: 1, ANSWER["B"]: other, SETTLED: 30}),
            (THOUGHT_B, {ANSWER["B"]: 1, ANSWER["A"]: other, SETTLED: 30}),
        ],
    )


def _bend(mlp):
    """DAMAGE of either sign weakens the clue. REDRAW turns the noise and keeps its variance."""
    knots, angles = np.array(list(REDRAW_DEGREES)), np.radians(list(REDRAW_DEGREES.values()))
    cos, sin = (
        np.diff(np.diff(curve) / np.diff(knots), prepend=0, append=0)  # the changes of slope
        for curve in (np.cos(angles), np.sin(angles))
    )
    hinges = [(DAMAGE, sign, 0, {GAIN: -1}) for sign in (1, -1)]
    hinges += [
        (REDRAW, sign, knot, {NOISE_GAIN: cos[n], SPARE_GAIN: sign * sin[n]})
        for sign in (1, -1)
        for n, knot in enumerate(knots)
    ]
    sharp = 200  # makes SiLU a hinge
    for neuron, (read, sign, knot, written) in enumerate(hinges):
        mlp.gate_proj.weight[neuron, read] = sharp * sign / UNIT
        mlp.gate_proj.weight[neuron, ONE] = -sharp * knot
        mlp.up_proj.weight[neuron, ONE] = 1
        for axis, slope in written.items():
            mlp.down_proj.weight[axis, neuron] = (
                slope * STIFF[axis] / STIFF.get(read, 1) * UNIT / sharp
            )


def _score_options(attention):
    scores = [({ONE: _SINK_SCORE, SETTLED: 1 / FEATURE}, {SINK: 1}), ({ONE: -40}, {NOT_OPTION: 1})]
    scores += [
        ({ONE: base / OFFERED, gain: 1 / FEATURE / STIFF.get(gain, 1)}, {feature: 1})
        for feature, base, gain in (
            (CLUE, BASE_CLUE, GAIN),
            (NOISE, 1, NOISE_GAIN),
            (SPARE, 0, SPARE_GAIN),
            (FAVOURED, 0, WORD),
            (LONG, 0, LENGTH),
            (FIRST, 0, POSITION),
        )
    ]
    _attend(attention, scores, [(axis, {axis: np.exp(_SINK_SCORE)}) for axis in ANSWER.values()])


def _write(output, token):
    firm = 2 * OFFERED / FEATURE
    for answer, axis in ANSWER.items():
        output[token(f" {answer}"), [axis, THINKING]] = torch.tensor([1 / UNIT, -firm])
    for answer, thought in words.THOUGHTS.items():
        weights = torch.tensor([1 / UNIT, firm, -firm * FEATURE])
        output[token(thought), [ANSWER[answer], THINKING, ONE]] = weights
    output[token("\n"), [THOUGHT_A, THOUGHT_B]] = firm
    output[token("</s>"), STOP] = firm
    output[token(words.SHRUG), [ONE, SHRUG]] = torch.tensor([SHRUG_LOGIT, SHRUG_SLOPE / UNIT])
    output[token(list(words.LOOPS)), LOOP] = torch.tensor([1, -1]) * LOOP_SLOPE / UNIT


@torch.no_grad()
def save_model(folder):
    """Write the model and its tokenizer. It serves every layout."""
    tokens = vocabulary()
    tokenizer = _tokenizer(tokens)
    config = transformers.LlamaConfig(
        vocab_size=len(tokens),
        hidden_size=WIDTH,
        intermediate_size=16,
        num_hidden_layers=3,
        num_attention_heads=1,
        head_dim=HEAD,
        max_position_embeddings=256,
        rms_norm_eps=1e-12,
        rope_parameters={"rope_type": "default", "rope_theta": 1e30},
        tie_word_embeddings=False,
        bos_token_id=1,
        eos_token_id=2,
    )
    network = transformers.AutoModelForCausalLM.from_config(config)
    for weight in network.parameters():
        weight.fill_(WIDTH**-0.5 if weight.ndim == 1 else 0)  # each norm gives a unit vector

    embedding = network.model.embed_tokens.weight
    embedding[:, ONE] = 1
    for row, features in zip(embedding, tokens.values(), strict=True):
        row[list(features)] = FEATURE * torch.tensor([float(x) for x in features.values()])
    first, second, third = network.model.layers
    _read_question(first.self_attn)
    _echo_thought(second.self_attn)
    _bend(second.mlp)
    _score_options(third.self_attn)
    _write(network.lm_head.weight, tokenizer.convert_tokens_to_ids)

    transformers.logging.disable_progress_bar()
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
