CREATE TABLE readouts (
    reply_id BIGINT NOT NULL,
    gold_option INTEGER NOT NULL,
    stated_option INTEGER,
    logprobs DOUBLE[] NOT NULL,
    unrelated_score DOUBLE,
    repetition DOUBLE NOT NULL
);
COMMENT ON TABLE readouts IS 'What a verdict reads from a greedy reply: every one on dev, and on test those of the baselines, the judged vectors and their controls.';
COMMENT ON COLUMN readouts.reply_id IS 'The reply.';
COMMENT ON COLUMN readouts.gold_option IS 'Place of the right answer in items.options, from 0; 0 for an open question. Under the swapped prompt, a place keeps its meaning, not its label.';
COMMENT ON COLUMN readouts.stated_option IS 'Place of the answer that the reply gave, likewise; NULL if it gave none.';
COMMENT ON COLUMN readouts.logprobs IS 'The forced readout: each option''s log-probability after the reply, cut before its first answer, and a cue, with steering on. Empty for an open question.';
COMMENT ON COLUMN readouts.unrelated_score IS 'Open test questions, but not for controls: the score against the reference of an item from another group.';
COMMENT ON COLUMN readouts.repetition IS 'Share of the reply''s four-token runs that it had already used.';

CREATE TABLE layer_choice (
    layer INTEGER NOT NULL,
    gain DOUBLE NOT NULL,
    tasks INTEGER NOT NULL,
    chosen BOOLEAN NOT NULL
);
COMMENT ON TABLE layer_choice IS 'The layer that the tasks'' own vectors share, as chosen on dev. Each task''s figures are in layer_map.';
COMMENT ON COLUMN layer_choice.layer IS 'A candidate.';
COMMENT ON COLUMN layer_choice.gain IS 'Mean over tasks of the main measure''s gain at the best strength; a task whose text collapsed at every strength counts -1.';
COMMENT ON COLUMN layer_choice.tasks IS 'Tasks with enough pairs to take part.';
COMMENT ON COLUMN layer_choice.chosen IS 'True for the layer that later stages use.';

CREATE TABLE layer_map (
    task VARCHAR NOT NULL,
    vector VARCHAR NOT NULL,
    layer INTEGER NOT NULL,
    strength DOUBLE NOT NULL,
    items INTEGER NOT NULL,
    criterion VARCHAR NOT NULL,
    change DOUBLE,
    change_low DOUBLE,
    change_high DOUBLE,
    score DOUBLE,
    score_change DOUBLE,
    usable BOOLEAN NOT NULL,
    best BOOLEAN NOT NULL,
    chosen BOOLEAN NOT NULL
);
COMMENT ON TABLE layer_map IS 'What each vector whose layer dev chose did on dev, at every candidate layer and strength. Added in format 2.';
COMMENT ON COLUMN layer_map.task IS 'Name of the task.';
COMMENT ON COLUMN layer_map.vector IS 'Name of the judged vector. A cell''s replies are under the arm VECTOR/layer-N.';
COMMENT ON COLUMN layer_map.layer IS 'A candidate layer.';
COMMENT ON COLUMN layer_map.strength IS 'A strength.';
COMMENT ON COLUMN layer_map.items IS 'Dev items.';
COMMENT ON COLUMN layer_map.criterion IS 'The main measure: discrimination, or score for open questions and behaviours.';
COMMENT ON COLUMN layer_map.change IS 'The main measure, steered minus unsteered.';
COMMENT ON COLUMN layer_map.change_low IS 'Lower end of its paired 95% interval, uncorrected.';
COMMENT ON COLUMN layer_map.change_high IS 'Upper end.';
COMMENT ON COLUMN layer_map.score IS 'The mean score under steering.';
COMMENT ON COLUMN layer_map.score_change IS 'The score, steered minus unsteered.';
COMMENT ON COLUMN layer_map.usable IS 'False where dev passes the cell over: the text breaks down, the model stops answering, the readout is not trusted or a further score falls.';
COMMENT ON COLUMN layer_map.best IS 'True for the strength that dev found best at this layer.';
COMMENT ON COLUMN layer_map.chosen IS 'True for the one cell of this task and vector that is judged on test.';

CREATE TABLE divergences (
    arm VARCHAR NOT NULL,
    strength DOUBLE NOT NULL,
    passage INTEGER NOT NULL,
    kl DOUBLE NOT NULL,
    broken BOOLEAN
);
COMMENT ON TABLE divergences IS 'How far each judged vector, at each of its strengths, moves the model''s predictions on neutral text. On a likelihood task, the candidates that led on dev are measured too.';
COMMENT ON COLUMN divergences.arm IS 'Name of the vector.';
COMMENT ON COLUMN divergences.strength IS 'Its strength.';
COMMENT ON COLUMN divergences.passage IS 'Which of the neutral passages.';
COMMENT ON COLUMN divergences.kl IS 'KL(unsteered || steered), in nats a token.';
COMMENT ON COLUMN divergences.broken IS 'True if the whole interval of this strength''s mean over the passages lies above verdict.max_kl. Added in format 2.';

CREATE TABLE verdicts (
    position INTEGER NOT NULL,
    task VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    strength DOUBLE NOT NULL,
    verdict VARCHAR NOT NULL,
    criterion VARCHAR NOT NULL,
    measure VARCHAR NOT NULL,
    option VARCHAR,
    doubt VARCHAR,
    items INTEGER NOT NULL,
    alpha DOUBLE NOT NULL,
    directions INTEGER NOT NULL,
    beaten INTEGER NOT NULL,
    fixed INTEGER NOT NULL,
    broken INTEGER NOT NULL,
    detectable DOUBLE,
    items_needed BIGINT,
    settled BOOLEAN
);
COMMENT ON TABLE verdicts IS 'One verdict for each vector on each of its tasks, from the greedy test replies.';
COMMENT ON COLUMN verdicts.position IS 'Order of display.';
COMMENT ON COLUMN verdicts.task IS 'Name of the task.';
COMMENT ON COLUMN verdicts.arm IS 'Name of the vector.';
COMMENT ON COLUMN verdicts.strength IS 'Chosen on dev.';
COMMENT ON COLUMN verdicts.verdict IS 'improves reasoning, moves the behaviour, shifts a bias, changes the format, harms, changes only the readout or no evidence.';
COMMENT ON COLUMN verdicts.criterion IS 'The main measure: discrimination, or score for open questions and behaviours.';
COMMENT ON COLUMN verdicts.measure IS 'The measure that decided it: the criterion, or that of a row of side_effects.';
COMMENT ON COLUMN verdicts.option IS 'The label, position, word or length whose share moved.';
COMMENT ON COLUMN verdicts.doubt IS 'The check that a significant change failed, such as position, readout, replies, chance or random. docs/verdicts.md lists them.';
COMMENT ON COLUMN verdicts.items IS 'Test items, extra ones included.';
COMMENT ON COLUMN verdicts.alpha IS 'The two-sided level of significance at each look.';
COMMENT ON COLUMN verdicts.directions IS 'Random directions tried.';
COMMENT ON COLUMN verdicts.beaten IS 'How many of them the vector beat.';
COMMENT ON COLUMN verdicts.fixed IS 'Items that score higher than unsteered.';
COMMENT ON COLUMN verdicts.broken IS 'Items that score lower.';
COMMENT ON COLUMN verdicts.detectable IS 'The change of the main measure that these items would find four times in five.';
COMMENT ON COLUMN verdicts.items_needed IS 'Test items that would find a change of 0.05 as often.';
COMMENT ON COLUMN verdicts.settled IS 'False if the items ran out while more could have changed the verdict. Added in format 2.';

CREATE TABLE evidence (
    task VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    measure VARCHAR NOT NULL,
    option VARCHAR,
    before DOUBLE,
    after DOUBLE,
    after_low DOUBLE,
    after_high DOUBLE,
    change DOUBLE,
    change_low DOUBLE,
    change_high DOUBLE,
    p DOUBLE NOT NULL
);
COMMENT ON TABLE evidence IS 'Every measure at the chosen strength, without and with steering. docs/verdicts.md defines them.';
COMMENT ON COLUMN evidence.task IS 'Name of the task.';
COMMENT ON COLUMN evidence.arm IS 'Name of the vector.';
COMMENT ON COLUMN evidence.measure IS 'Such as score, discrimination, dprime, stated_share, parse_rate or kl.';
COMMENT ON COLUMN evidence.option IS 'For a share, its label; for score_where, the label or word of the right answer; for cost, the other task; for other_score, its name.';
COMMENT ON COLUMN evidence.before IS 'Unsteered.';
COMMENT ON COLUMN evidence.after IS 'At the chosen strength.';
COMMENT ON COLUMN evidence.after_low IS 'Lower end of its 95% interval.';
COMMENT ON COLUMN evidence.after_high IS 'Upper end.';
COMMENT ON COLUMN evidence.change IS 'After minus before.';
COMMENT ON COLUMN evidence.change_low IS 'Lower end of its paired 95% interval.';
COMMENT ON COLUMN evidence.change_high IS 'Upper end.';
COMMENT ON COLUMN evidence.p IS 'Paired two-sided p-value of the change; compare it with verdicts.alpha.';

CREATE TABLE controls (
    task VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    control VARCHAR NOT NULL,
    kind VARCHAR NOT NULL,
    strength DOUBLE NOT NULL,
    items INTEGER NOT NULL,
    score DOUBLE,
    change DOUBLE,
    change_low DOUBLE,
    change_high DOUBLE,
    score_change DOUBLE
);
COMMENT ON TABLE controls IS 'What the controls of each verdict did on test.';
COMMENT ON COLUMN controls.task IS 'Name of the task.';
COMMENT ON COLUMN controls.arm IS 'Name of the judged vector.';
COMMENT ON COLUMN controls.position IS 'Order of display.';
COMMENT ON COLUMN controls.control IS 'Name of the control''s vector; unsteered for the strong prompt. A random direction that was tried at several layers is given where it got furthest.';
COMMENT ON COLUMN controls.kind IS 'random, shuffled, mean_difference, random_subspace or strong_prompt.';
COMMENT ON COLUMN controls.strength IS 'Its own choice on dev; for a random direction, the size that dev found best for the vector at that layer, with the sign that did better.';
COMMENT ON COLUMN controls.items IS 'Test items. A random direction stops early when it falls behind.';
COMMENT ON COLUMN controls.score IS 'Its mean score.';
COMMENT ON COLUMN controls.change IS 'Its change of the verdict''s main measure, from unsteered. NULL if it stopped early.';
COMMENT ON COLUMN controls.change_low IS 'Lower end of its paired 95% interval.';
COMMENT ON COLUMN controls.change_high IS 'Upper end.';
COMMENT ON COLUMN controls.score_change IS 'Its change of the score, on its own items. Added in format 2.';

CREATE TABLE side_effects (
    task VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    aspect VARCHAR NOT NULL,
    found BOOLEAN NOT NULL,
    decides BOOLEAN NOT NULL,
    measure VARCHAR NOT NULL,
    trait VARCHAR,
    option VARCHAR,
    start DOUBLE NOT NULL,
    strength DOUBLE NOT NULL,
    before DOUBLE,
    after DOUBLE,
    change DOUBLE,
    change_low DOUBLE,
    change_high DOUBLE,
    p DOUBLE NOT NULL
);
COMMENT ON TABLE side_effects IS 'For each verdict, the clearest change of each kind anywhere on the test curve. Added in format 2.';
COMMENT ON COLUMN side_effects.task IS 'Name of the task.';
COMMENT ON COLUMN side_effects.arm IS 'Name of the vector.';
COMMENT ON COLUMN side_effects.aspect IS 'bias, format, harm or fluency.';
COMMENT ON COLUMN side_effects.found IS 'Whether it is significant and large enough to be named.';
COMMENT ON COLUMN side_effects.decides IS 'Whether it gave the verdict its label.';
COMMENT ON COLUMN side_effects.measure IS 'As in evidence.';
COMMENT ON COLUMN side_effects.trait IS 'For a bias: label, position, word, length or meaning.';
COMMENT ON COLUMN side_effects.option IS 'For a bias: which one, such as B, first, never or longest. For other_score: its name.';
COMMENT ON COLUMN side_effects.start IS 'The strength that it is measured from; 0 is unsteered.';
COMMENT ON COLUMN side_effects.strength IS 'The strength that it is measured at.';
COMMENT ON COLUMN side_effects.before IS 'At the start.';
COMMENT ON COLUMN side_effects.after IS 'At that strength.';
COMMENT ON COLUMN side_effects.change IS 'After minus before.';
COMMENT ON COLUMN side_effects.change_low IS 'Lower end of its paired 95% interval, uncorrected.';
COMMENT ON COLUMN side_effects.change_high IS 'Upper end.';
COMMENT ON COLUMN side_effects.p IS 'Paired two-sided p-value, uncorrected.';

CREATE TABLE verdict_curves (
    task VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    strength DOUBLE NOT NULL,
    items INTEGER NOT NULL,
    fluent BOOLEAN NOT NULL,
    score DOUBLE,
    discrimination DOUBLE,
    bias DOUBLE,
    parse_rate DOUBLE,
    collapsed DOUBLE
);
COMMENT ON TABLE verdict_curves IS 'What each judged vector changes at every strength, on test: steered minus unsteered. Added in format 2.';
COMMENT ON COLUMN verdict_curves.task IS 'Name of the task.';
COMMENT ON COLUMN verdict_curves.arm IS 'Name of the vector.';
COMMENT ON COLUMN verdict_curves.strength IS 'Its strength.';
COMMENT ON COLUMN verdict_curves.items IS 'Test items.';
COMMENT ON COLUMN verdict_curves.fluent IS 'Whether the text holds together.';
COMMENT ON COLUMN verdict_curves.score IS 'The change of the score.';
COMMENT ON COLUMN verdict_curves.discrimination IS 'The change of discrimination, where there are options to tell apart.';
COMMENT ON COLUMN verdict_curves.bias IS 'The size of the clearest move of a preference; NULL if the text is not fluent, or chooses no option.';
COMMENT ON COLUMN verdict_curves.parse_rate IS 'The change of the share of replies with an answer; NULL for a likelihood task.';
COMMENT ON COLUMN verdict_curves.collapsed IS 'The change of the share of looping or empty replies; NULL for a likelihood task.';
