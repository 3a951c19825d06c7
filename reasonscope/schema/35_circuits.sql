CREATE TABLE patched_replies (
    reply_id BIGINT NOT NULL,
    task VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    strength DOUBLE NOT NULL,
    item_id VARCHAR NOT NULL,
    measure VARCHAR NOT NULL,
    positions INTEGER NOT NULL,
    all_heads DOUBLE,
    no_steering DOUBLE,
    all_heads_leads DOUBLE[],
    no_steering_leads DOUBLE[]
);
COMMENT ON TABLE patched_replies IS 'The steered test replies that were replayed up to their answers for head patching.';
COMMENT ON COLUMN patched_replies.reply_id IS 'The reply.';
COMMENT ON COLUMN patched_replies.task IS 'Name of the task.';
COMMENT ON COLUMN patched_replies.arm IS 'Name of the vector.';
COMMENT ON COLUMN patched_replies.strength IS 'Its strength.';
COMMENT ON COLUMN patched_replies.item_id IS 'The item.';
COMMENT ON COLUMN patched_replies.measure IS 'logit difference (the right option minus the mean of the others; in format 1, minus the best other), or cosine distance for open answers.';
COMMENT ON COLUMN patched_replies.positions IS 'Steered positions before the answer. With none, nothing is patched.';
COMMENT ON COLUMN patched_replies.all_heads IS 'The effect of patching every head at once.';
COMMENT ON COLUMN patched_replies.no_steering IS 'The effect of taking the vector away altogether.';
COMMENT ON COLUMN patched_replies.all_heads_leads IS 'As head_effects.leads, for every head at once. Added in format 2.';
COMMENT ON COLUMN patched_replies.no_steering_leads IS 'Likewise, for taking the vector away. Added in format 2.';

CREATE TABLE head_effects (
    reply_id BIGINT NOT NULL,
    layer SMALLINT NOT NULL,
    head SMALLINT NOT NULL,
    effect FLOAT NOT NULL,
    leads FLOAT[]
);
COMMENT ON TABLE head_effects IS 'For each patched reply, each head above the steered layer.';
COMMENT ON COLUMN head_effects.reply_id IS 'The reply.';
COMMENT ON COLUMN head_effects.layer IS 'The head''s block, from 0.';
COMMENT ON COLUMN head_effects.head IS 'Its number, from 0.';
COMMENT ON COLUMN head_effects.effect IS 'How the measure changes when this head is given its unsteered output.';
COMMENT ON COLUMN head_effects.leads IS 'For each of items.options, how its logit minus the mean of the others changes. NULL for open answers. Added in format 2.';

CREATE TABLE head_grids (
    task VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    minus VARCHAR,
    layer SMALLINT NOT NULL,
    head SMALLINT NOT NULL,
    items INTEGER NOT NULL,
    effect DOUBLE NOT NULL,
    low DOUBLE,
    high DOUBLE,
    groups INTEGER
);
COMMENT ON TABLE head_grids IS 'Each head''s mean effect over the items with a steered position.';
COMMENT ON COLUMN head_grids.task IS 'Name of the task.';
COMMENT ON COLUMN head_grids.arm IS 'Name of the vector.';
COMMENT ON COLUMN head_grids.minus IS 'If given, the vector whose effect on the same item is subtracted.';
COMMENT ON COLUMN head_grids.layer IS 'The head''s block, from 0.';
COMMENT ON COLUMN head_grids.head IS 'Its number, from 0.';
COMMENT ON COLUMN head_grids.items IS 'Items averaged.';
COMMENT ON COLUMN head_grids.effect IS 'The mean; since format 2, less what preferences explain.';
COMMENT ON COLUMN head_grids.low IS 'Lower end of its 95% interval, uncorrected.';
COMMENT ON COLUMN head_grids.high IS 'Upper end.';
COMMENT ON COLUMN head_grids.groups IS 'The number of groups that the interval is worth; its degrees of freedom are one fewer. Added in format 2.';

CREATE TABLE preferred_options (
    task VARCHAR NOT NULL,
    preference VARCHAR NOT NULL,
    item_id VARCHAR NOT NULL,
    option INTEGER NOT NULL
);
COMMENT ON TABLE preferred_options IS 'The option that each preference stands for on each patched item. Added in format 2.';
COMMENT ON COLUMN preferred_options.task IS 'Name of the task.';
COMMENT ON COLUMN preferred_options.preference IS 'What recurs across items: a label, a place in the prompt from 1, an option''s text or its length, as in label B, place 1, text Yes or length longest.';
COMMENT ON COLUMN preferred_options.item_id IS 'The item.';
COMMENT ON COLUMN preferred_options.option IS 'Its place in items.options, from 0.';

CREATE TABLE preference_grids (
    task VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    preference VARCHAR NOT NULL,
    minus VARCHAR,
    layer SMALLINT NOT NULL,
    head SMALLINT NOT NULL,
    items INTEGER NOT NULL,
    effect DOUBLE NOT NULL,
    low DOUBLE,
    high DOUBLE,
    groups INTEGER NOT NULL
);
COMMENT ON TABLE preference_grids IS 'Like head_grids, for the lead of an option that is fixed across items, whichever is right. Added in format 2.';
COMMENT ON COLUMN preference_grids.task IS 'Name of the task.';
COMMENT ON COLUMN preference_grids.arm IS 'Name of the vector.';
COMMENT ON COLUMN preference_grids.preference IS 'As in preferred_options.';
COMMENT ON COLUMN preference_grids.minus IS 'If given, the vector whose effect on the same item is subtracted.';
COMMENT ON COLUMN preference_grids.layer IS 'The head''s block, from 0.';
COMMENT ON COLUMN preference_grids.head IS 'Its number, from 0.';
COMMENT ON COLUMN preference_grids.items IS 'Items that have the option.';
COMMENT ON COLUMN preference_grids.effect IS 'The mean, less what reasoning explains.';
COMMENT ON COLUMN preference_grids.low IS 'Lower end of its 95% interval, uncorrected.';
COMMENT ON COLUMN preference_grids.high IS 'Upper end.';
COMMENT ON COLUMN preference_grids.groups IS 'The number of groups that the interval is worth; its degrees of freedom are one fewer.';

CREATE TABLE head_questions (
    task VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    preference VARCHAR,
    separated BOOLEAN NOT NULL,
    all_heads DOUBLE NOT NULL,
    all_heads_low DOUBLE,
    all_heads_high DOUBLE,
    no_steering DOUBLE NOT NULL,
    no_steering_low DOUBLE,
    no_steering_high DOUBLE
);
COMMENT ON TABLE head_questions IS 'For each vector''s grid on a task with options: its two controls, averaged as its heads are. Added in format 2.';
COMMENT ON COLUMN head_questions.task IS 'Name of the task.';
COMMENT ON COLUMN head_questions.arm IS 'Name of the vector.';
COMMENT ON COLUMN head_questions.preference IS 'As in preferred_options; NULL for the right option''s lead.';
COMMENT ON COLUMN head_questions.separated IS 'False if the items cannot tell this question from the others, as when one label is always right. Its figures are then plain means.';
COMMENT ON COLUMN head_questions.all_heads IS 'The mean effect of patching every head at once.';
COMMENT ON COLUMN head_questions.all_heads_low IS 'Lower end of its 95% interval.';
COMMENT ON COLUMN head_questions.all_heads_high IS 'Upper end.';
COMMENT ON COLUMN head_questions.no_steering IS 'The mean effect of taking the vector away altogether.';
COMMENT ON COLUMN head_questions.no_steering_low IS 'Lower end of its 95% interval.';
COMMENT ON COLUMN head_questions.no_steering_high IS 'Upper end.';

CREATE TABLE spans (
    reply_id BIGINT NOT NULL,
    task VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    strength DOUBLE NOT NULL,
    item_id VARCHAR NOT NULL,
    pieces VARCHAR[] NOT NULL,
    shifts FLOAT[] NOT NULL,
    start INTEGER NOT NULL,
    stop INTEGER NOT NULL,
    total DOUBLE NOT NULL,
    phrase VARCHAR
);
COMMENT ON TABLE spans IS 'Steered test replies, token by token, with the span that steering favoured most.';
COMMENT ON COLUMN spans.reply_id IS 'The reply.';
COMMENT ON COLUMN spans.task IS 'Name of the task.';
COMMENT ON COLUMN spans.arm IS 'Name of the vector.';
COMMENT ON COLUMN spans.strength IS 'Its strength.';
COMMENT ON COLUMN spans.item_id IS 'The item.';
COMMENT ON COLUMN spans.pieces IS 'The text of each token.';
COMMENT ON COLUMN spans.shifts IS 'Each token''s steered minus unsteered log-probability.';
COMMENT ON COLUMN spans.start IS 'The span''s first token, from 0.';
COMMENT ON COLUMN spans.stop IS 'The token after its last.';
COMMENT ON COLUMN spans.total IS 'The sum of its shifts.';
COMMENT ON COLUMN spans.phrase IS 'Its text with single spaces. NULL if it is blank or became no likelier.';

CREATE VIEW phrases AS
SELECT task, arm, lower(phrase) AS phrase, count(*) AS wins, avg(total) AS total
FROM spans WHERE phrase IS NOT NULL GROUP BY ALL;
COMMENT ON VIEW phrases IS 'For each task, arm and phrase in lower case: how many replies it is the span of (wins), and its mean total.';
