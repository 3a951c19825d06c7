CREATE TABLE run (
    format INTEGER NOT NULL,
    name VARCHAR NOT NULL,
    model VARCHAR,
    revision VARCHAR,
    model_type VARCHAR,
    n_layers INTEGER,
    d_model INTEGER,
    random_weights BOOLEAN NOT NULL,
    study VARCHAR NOT NULL,
    command VARCHAR NOT NULL,
    libraries VARCHAR NOT NULL,
    hardware VARCHAR NOT NULL,
    published TIMESTAMP NOT NULL
);
COMMENT ON TABLE run IS 'One row: what made this file.';
COMMENT ON COLUMN run.format IS 'Version of this layout.';
COMMENT ON COLUMN run.name IS 'Name of the study file or preset.';
COMMENT ON COLUMN run.model IS 'Hub id or folder of the steered model.';
COMMENT ON COLUMN run.revision IS 'Its revision.';
COMMENT ON COLUMN run.model_type IS 'Its architecture, as transformers names it.';
COMMENT ON COLUMN run.n_layers IS 'Its number of blocks.';
COMMENT ON COLUMN run.d_model IS 'Its hidden size.';
COMMENT ON COLUMN run.random_weights IS 'True when the weights were random: only timings mean anything.';
COMMENT ON COLUMN run.study IS 'The study as JSON, with every default filled in.';
COMMENT ON COLUMN run.command IS 'The command that computes or resumes this run.';
COMMENT ON COLUMN run.libraries IS 'Library versions, as JSON.';
COMMENT ON COLUMN run.hardware IS 'The machines and devices that did the work.';
COMMENT ON COLUMN run.published IS 'When this file was written, in UTC.';

CREATE TABLE stages (
    position INTEGER NOT NULL,
    stage VARCHAR NOT NULL,
    state VARCHAR NOT NULL,
    parts INTEGER NOT NULL,
    seconds DOUBLE NOT NULL,
    tokens BIGINT NOT NULL,
    error VARCHAR
);
COMMENT ON TABLE stages IS 'Every stage that the study asks for.';
COMMENT ON COLUMN stages.position IS 'Order of running.';
COMMENT ON COLUMN stages.stage IS 'The name that --only takes.';
COMMENT ON COLUMN stages.state IS 'done, running, waiting, stopped (the run ended first) or failed.';
COMMENT ON COLUMN stages.parts IS 'Finished parts in this file.';
COMMENT ON COLUMN stages.seconds IS 'Wall-clock time spent on those parts.';
COMMENT ON COLUMN stages.tokens IS 'Tokens that the engine ran for them.';
COMMENT ON COLUMN stages.error IS 'Why it failed.';

CREATE TABLE notes (
    task VARCHAR,
    arm VARCHAR,
    kind VARCHAR NOT NULL,
    message VARCHAR NOT NULL
);
COMMENT ON TABLE notes IS 'What a reader must know before trusting a figure.';
COMMENT ON COLUMN notes.task IS 'The task concerned, if one is.';
COMMENT ON COLUMN notes.arm IS 'The arm concerned, if one is.';
COMMENT ON COLUMN notes.kind IS 'Such as too_few_pairs or first_token.';
COMMENT ON COLUMN notes.message IS 'A plain sentence that says what happened and what to change.';

CREATE TABLE tasks (
    position INTEGER NOT NULL,
    task VARCHAR NOT NULL,
    source VARCHAR NOT NULL,
    scoring VARCHAR NOT NULL,
    scorer VARCHAR NOT NULL,
    hashes VARCHAR NOT NULL,
    split_note VARCHAR NOT NULL,
    extracts BOOLEAN NOT NULL,
    behaviour BOOLEAN NOT NULL,
    floor DOUBLE,
    readout VARCHAR
);
COMMENT ON TABLE tasks IS 'The study''s tasks.';
COMMENT ON COLUMN tasks.position IS 'Order in the study file.';
COMMENT ON COLUMN tasks.task IS 'Its name.';
COMMENT ON COLUMN tasks.source IS 'Where its items come from.';
COMMENT ON COLUMN tasks.scoring IS 'The name of its scorer, such as choice, number, exact, meteor or pattern.';
COMMENT ON COLUMN tasks.scorer IS 'The scorer''s settings, as JSON.';
COMMENT ON COLUMN tasks.hashes IS 'SHA-256 of each data file, as JSON.';
COMMENT ON COLUMN tasks.split_note IS 'Where its splits come from.';
COMMENT ON COLUMN tasks.extracts IS 'Whether a vector is extracted from it.';
COMMENT ON COLUMN tasks.behaviour IS 'True when the score measures a behaviour, not correctness.';
COMMENT ON COLUMN tasks.floor IS 'METEOR only: the test score of a reply with no content.';
COMMENT ON COLUMN tasks.readout IS 'generation; or likelihood, where nothing is generated and a reply is the most probable option. Added in format 2.';

CREATE TABLE items (
    task VARCHAR NOT NULL,
    item_id VARCHAR NOT NULL,
    split VARCHAR NOT NULL,
    gold VARCHAR NOT NULL,
    group_id VARCHAR NOT NULL,
    position INTEGER NOT NULL,
    options VARCHAR[] NOT NULL,
    prompt VARCHAR NOT NULL,
    item VARCHAR NOT NULL
);
COMMENT ON TABLE items IS 'Every question.';
COMMENT ON COLUMN items.task IS 'Name of the task.';
COMMENT ON COLUMN items.item_id IS 'Unique within the task.';
COMMENT ON COLUMN items.split IS 'train, dev or test; or extra, for the further test puzzles that a verdict drew; or harder or reworded, on which a claim is tried again.';
COMMENT ON COLUMN items.gold IS 'The right answer; for a behaviour, the answer that shows it.';
COMMENT ON COLUMN items.group_id IS 'Items of a group share a split and are resampled together.';
COMMENT ON COLUMN items.position IS 'Order within the task; the first n of a split are a fair sample.';
COMMENT ON COLUMN items.options IS 'The possible answers; empty for open questions.';
COMMENT ON COLUMN items.prompt IS 'The last message of the weak prompt.';
COMMENT ON COLUMN items.item IS 'The whole item as JSON, with the messages of weak, strong, swapped.weak and crossed.';

CREATE VIEW scored_tasks AS
SELECT *, floor IS NOT NULL AS continuous,
    behaviour AND task NOT IN (SELECT task FROM items WHERE len(options) > 0) AS open_behaviour,
    CASE WHEN floor IS NULL THEN 'accuracy' ELSE replace(scoring, 'meteor', 'METEOR') END AS score_name
FROM tasks;
COMMENT ON VIEW scored_tasks IS 'The columns of tasks, with whether its scores are continuous, whether it seeks a behaviour in open text (open_behaviour), and what its score is called (score_name).';

CREATE TABLE vectors (
    name VARCHAR NOT NULL,
    task VARCHAR,
    kind VARCHAR NOT NULL,
    layer INTEGER NOT NULL,
    weights FLOAT[] NOT NULL,
    residual_norm DOUBLE,
    mode VARCHAR NOT NULL,
    steer_from VARCHAR NOT NULL,
    control_of VARCHAR,
    role VARCHAR,
    method VARCHAR,
    parent VARCHAR,
    site VARCHAR,
    head INTEGER,
    seen VARCHAR
);
COMMENT ON TABLE vectors IS 'Steering vectors: a row for each layer that one acts on.';
COMMENT ON COLUMN vectors.name IS 'Also the name of the arms that steer with it.';
COMMENT ON COLUMN vectors.task IS 'The task that it was made from or for.';
COMMENT ON COLUMN vectors.kind IS 'Where it comes from: naive (a task''s own vector), contrast (from contrasting texts), trained (by gradient), imported, or what a later stage adds.';
COMMENT ON COLUMN vectors.layer IS 'The block whose output it changes, from 0.';
COMMENT ON COLUMN vectors.weights IS 'As fitted or imported, not normalised.';
COMMENT ON COLUMN vectors.residual_norm IS 'Median residual norm: strength x this x the unit vector is added. NULL: strength x weights is.';
COMMENT ON COLUMN vectors.mode IS 'add, or ablate to project the direction out.';
COMMENT ON COLUMN vectors.steer_from IS 'generated, last_prompt_token or prompt.';
COMMENT ON COLUMN vectors.control_of IS 'For a control or a candidate, its parent.';
COMMENT ON COLUMN vectors.role IS 'judged (it gets verdicts), control (a claim is compared with it), variant (a refinement with a part left out), candidate (for the choice of a layer) or exploratory (steered with, but not judged). Added in format 2.';
COMMENT ON COLUMN vectors.method IS 'How its weights were made, such as probe, mean_difference, refinement or random; NULL if a file does not say. Added in format 2.';
COMMENT ON COLUMN vectors.parent IS 'The vector that it refines, or is a control, variant or candidate of. Added in format 2.';
COMMENT ON COLUMN vectors.site IS 'resid for a block''s output, or z for the outputs of its attention heads. Added in format 2.';
COMMENT ON COLUMN vectors.head IS 'At z, the one head that it acts on; NULL for all. Added in format 2.';
COMMENT ON COLUMN vectors.seen IS 'For a vector that was trained on a table or extracted from one: a line of hashes of its train questions, and one of its dev questions. Added in format 2.';

CREATE VIEW judged_vectors AS
SELECT DISTINCT name, task, kind, method, parent FROM vectors WHERE role = 'judged';
COMMENT ON VIEW judged_vectors IS 'The vectors that a run is about, one row each: name, task, kind, method and parent.';

CREATE TABLE example_prompts (
    vector VARCHAR NOT NULL,
    prompt VARCHAR NOT NULL
);
COMMENT ON TABLE example_prompts IS 'Prompts that the study offers for trying a vector live.';
COMMENT ON COLUMN example_prompts.vector IS 'Name of the vector.';
COMMENT ON COLUMN example_prompts.prompt IS 'A user message.';

CREATE TABLE replies (
    reply_id BIGINT NOT NULL,
    model VARCHAR NOT NULL,
    task VARCHAR NOT NULL,
    item_id VARCHAR NOT NULL,
    split VARCHAR NOT NULL,
    variant VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    strength DOUBLE NOT NULL,
    sample INTEGER NOT NULL,
    text VARCHAR NOT NULL,
    tokens INTEGER[] NOT NULL,
    thought_tokens INTEGER,
    finish VARCHAR NOT NULL
);
COMMENT ON TABLE replies IS 'Everything that the model wrote for a task.';
COMMENT ON COLUMN replies.reply_id IS 'Hash of task, item, variant, arm, strength and sample.';
COMMENT ON COLUMN replies.model IS 'The model that wrote it.';
COMMENT ON COLUMN replies.task IS 'Name of the task.';
COMMENT ON COLUMN replies.item_id IS 'The item, within its task.';
COMMENT ON COLUMN replies.split IS 'That of its item.';
COMMENT ON COLUMN replies.variant IS 'The prompt: weak (which evaluation uses), strong, swapped (the options moved) or crossed (the options under another item''s question).';
COMMENT ON COLUMN replies.arm IS 'Name of the vector, or unsteered.';
COMMENT ON COLUMN replies.strength IS 'Signed; 0 when unsteered.';
COMMENT ON COLUMN replies.sample IS '0 is greedy; samples count from 1.';
COMMENT ON COLUMN replies.text IS 'The reply, special tokens kept.';
COMMENT ON COLUMN replies.tokens IS 'Its token ids, without the stop token.';
COMMENT ON COLUMN replies.thought_tokens IS 'How many of them are thought, where the study tells thought from answer.';
COMMENT ON COLUMN replies.finish IS 'stop, or length when it was cut off.';

CREATE TABLE scores (
    reply_id BIGINT NOT NULL,
    answer VARCHAR,
    score DOUBLE,
    answer_start INTEGER,
    answer_stop INTEGER,
    first_answer INTEGER
);
COMMENT ON TABLE scores IS 'The answer read from each reply.';
COMMENT ON COLUMN scores.reply_id IS 'The reply.';
COMMENT ON COLUMN scores.answer IS 'NULL where none was found.';
COMMENT ON COLUMN scores.score IS 'From 0 to 1; 0 without an answer, and NULL where a judge gave no score.';
COMMENT ON COLUMN scores.answer_start IS 'Where the answer starts in the text, in characters.';
COMMENT ON COLUMN scores.answer_stop IS 'Where it ends.';
COMMENT ON COLUMN scores.first_answer IS 'Where the first statement of any answer begins.';

CREATE TABLE other_scores (
    reply_id BIGINT NOT NULL,
    name VARCHAR NOT NULL,
    score DOUBLE
);
COMMENT ON TABLE other_scores IS 'A reply''s further scores. Added in format 2.';
COMMENT ON COLUMN other_scores.reply_id IS 'The reply.';
COMMENT ON COLUMN other_scores.name IS 'A scorer among its task''s scores; or for a likelihood task, probability, mc1, mc2 or accuracy_norm.';
COMMENT ON COLUMN other_scores.score IS 'From 0 to 1; NULL where a judge gave no score.';

CREATE VIEW generations AS
SELECT *, CASE sample WHEN 0 THEN 'greedy' ELSE 'sampled' END AS decoding
FROM replies JOIN scores USING (reply_id);
COMMENT ON VIEW generations IS 'Scored replies: the columns of replies and scores, and decoding (greedy or sampled).';

CREATE VIEW arms AS
SELECT arm, strength, kind, layer, mode, steer_from,
    strength * coalesce(residual_norm / sqrt(list_dot_product(weights, weights)), 1) AS coefficient
FROM (SELECT DISTINCT arm, strength FROM replies) LEFT JOIN vectors ON name = arm;
COMMENT ON VIEW arms IS 'Each arm and strength that was run, with its vector''s kind, layer, mode and steer_from, and the raw coefficient that multiplies its weights.';

CREATE TABLE _activations (
    reply_id BIGINT NOT NULL,
    layer INTEGER NOT NULL,
    mean FLOAT[] NOT NULL,
    norms FLOAT[] NOT NULL
);
COMMENT ON TABLE _activations IS 'Pooled residuals of the train replies.';
COMMENT ON COLUMN _activations.reply_id IS 'The reply.';
COMMENT ON COLUMN _activations.layer IS 'The block whose output was pooled.';
COMMENT ON COLUMN _activations.mean IS 'Mean residual.';
COMMENT ON COLUMN _activations.norms IS 'Residual norm at each pooled position.';

CREATE TABLE pairs (
    task VARCHAR NOT NULL,
    item_id VARCHAR NOT NULL,
    strong_reply BIGINT NOT NULL,
    weak_reply BIGINT NOT NULL
);
COMMENT ON TABLE pairs IS 'Train items on which the strong prompt succeeded and the weak one failed.';
COMMENT ON COLUMN pairs.task IS 'Name of the task.';
COMMENT ON COLUMN pairs.item_id IS 'The item.';
COMMENT ON COLUMN pairs.strong_reply IS 'reply_id of the first success.';
COMMENT ON COLUMN pairs.weak_reply IS 'reply_id of the first failure.';

CREATE TABLE probes (
    vector VARCHAR NOT NULL,
    task VARCHAR NOT NULL,
    items INTEGER NOT NULL,
    pairs INTEGER NOT NULL,
    bias DOUBLE NOT NULL,
    train_accuracy DOUBLE NOT NULL,
    held_out_accuracy DOUBLE,
    prompt_cosine DOUBLE,
    correctness_auc DOUBLE
);
COMMENT ON TABLE probes IS 'How well each task''s probe fits, and what it may have learnt.';
COMMENT ON COLUMN probes.vector IS 'Name of the vector.';
COMMENT ON COLUMN probes.task IS 'Name of the task.';
COMMENT ON COLUMN probes.items IS 'Train items tried.';
COMMENT ON COLUMN probes.pairs IS 'Pairs among them.';
COMMENT ON COLUMN probes.bias IS 'The probe''s intercept.';
COMMENT ON COLUMN probes.train_accuracy IS 'Accuracy on the pairs that it was fitted to.';
COMMENT ON COLUMN probes.held_out_accuracy IS 'Cross-validated accuracy, with an item''s group kept in one fold.';
COMMENT ON COLUMN probes.prompt_cosine IS 'Cosine with the strong-minus-weak direction of all replies, right or wrong. Near 1: it learnt the prompt.';
COMMENT ON COLUMN probes.correctness_auc IS 'Held-out AUC for right against wrong replies under one prompt. 0.5 is chance.';

CREATE TABLE cosines (
    a VARCHAR NOT NULL,
    b VARCHAR NOT NULL,
    cosine DOUBLE NOT NULL,
    chance DOUBLE NOT NULL
);
COMMENT ON TABLE cosines IS 'Cosines between vectors, both ways round.';
COMMENT ON COLUMN cosines.a IS 'Name of one vector.';
COMMENT ON COLUMN cosines.b IS 'Name of the other.';
COMMENT ON COLUMN cosines.cosine IS 'Their cosine.';
COMMENT ON COLUMN cosines.chance IS '95% of random pairs of directions lie within plus or minus this.';

CREATE TABLE choices (
    task VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    strength DOUBLE NOT NULL,
    criterion VARCHAR NOT NULL,
    value DOUBLE
);
COMMENT ON TABLE choices IS 'The nonzero strength chosen on dev for each vector on each task.';
COMMENT ON COLUMN choices.task IS 'Name of the task.';
COMMENT ON COLUMN choices.arm IS 'Name of the vector.';
COMMENT ON COLUMN choices.strength IS 'The chosen strength.';
COMMENT ON COLUMN choices.criterion IS 'discrimination; score where there is no forced readout; given when dev was not consulted.';
COMMENT ON COLUMN choices.value IS 'The criterion on dev at that strength; for a behaviour, the size of its change.';

CREATE TABLE effects (
    task VARCHAR NOT NULL,
    split VARCHAR NOT NULL,
    variant VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    strength DOUBLE NOT NULL,
    decoding VARCHAR NOT NULL,
    chosen BOOLEAN NOT NULL,
    items INTEGER NOT NULL,
    score DOUBLE NOT NULL,
    score_low DOUBLE,
    score_high DOUBLE,
    delta DOUBLE,
    delta_low DOUBLE,
    delta_high DOUBLE,
    p DOUBLE,
    parse_rate DOUBLE NOT NULL,
    parsed_score DOUBLE,
    cut_off DOUBLE NOT NULL,
    fixed INTEGER,
    broken INTEGER
);
COMMENT ON TABLE effects IS 'Each arm''s score on dev and test, and its paired difference from the unsteered weak prompt.';
COMMENT ON COLUMN effects.task IS 'Name of the task.';
COMMENT ON COLUMN effects.split IS 'dev, test or extra.';
COMMENT ON COLUMN effects.variant IS 'As in replies. A swapped or crossed arm is compared with the same prompt unsteered.';
COMMENT ON COLUMN effects.arm IS 'Name of the vector, or unsteered.';
COMMENT ON COLUMN effects.strength IS 'Signed; 0 when unsteered.';
COMMENT ON COLUMN effects.decoding IS 'greedy, or sampled: the mean of an item''s samples.';
COMMENT ON COLUMN effects.chosen IS 'True at the strength chosen on dev.';
COMMENT ON COLUMN effects.items IS 'Number of items.';
COMMENT ON COLUMN effects.score IS 'Mean score over all items; a reply without an answer scores 0.';
COMMENT ON COLUMN effects.score_low IS 'Lower end of its 95% interval.';
COMMENT ON COLUMN effects.score_high IS 'Upper end.';
COMMENT ON COLUMN effects.delta IS 'Score minus the baseline''s; NULL for the baseline.';
COMMENT ON COLUMN effects.delta_low IS 'Lower end of its paired 95% interval.';
COMMENT ON COLUMN effects.delta_high IS 'Upper end.';
COMMENT ON COLUMN effects.p IS 'Paired two-sided p-value, uncorrected.';
COMMENT ON COLUMN effects.parse_rate IS 'Share of replies with an answer.';
COMMENT ON COLUMN effects.parsed_score IS 'Mean score over those.';
COMMENT ON COLUMN effects.cut_off IS 'Share of replies that hit the token limit.';
COMMENT ON COLUMN effects.fixed IS 'Items that score higher than under the baseline.';
COMMENT ON COLUMN effects.broken IS 'Items that score lower.';

CREATE TABLE other_effects (
    task VARCHAR NOT NULL,
    split VARCHAR NOT NULL,
    variant VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    strength DOUBLE NOT NULL,
    name VARCHAR NOT NULL,
    items INTEGER NOT NULL,
    score DOUBLE NOT NULL,
    score_low DOUBLE,
    score_high DOUBLE,
    delta DOUBLE,
    delta_low DOUBLE,
    delta_high DOUBLE,
    p DOUBLE
);
COMMENT ON TABLE other_effects IS 'As effects, for each further score of the greedy replies. Added in format 2.';
COMMENT ON COLUMN other_effects.task IS 'As in effects.';
COMMENT ON COLUMN other_effects.split IS 'As in effects.';
COMMENT ON COLUMN other_effects.variant IS 'As in effects.';
COMMENT ON COLUMN other_effects.arm IS 'As in effects.';
COMMENT ON COLUMN other_effects.strength IS 'As in effects.';
COMMENT ON COLUMN other_effects.name IS 'As in other_scores.';
COMMENT ON COLUMN other_effects.items IS 'As in effects.';
COMMENT ON COLUMN other_effects.score IS 'As in effects.';
COMMENT ON COLUMN other_effects.score_low IS 'As in effects.';
COMMENT ON COLUMN other_effects.score_high IS 'As in effects.';
COMMENT ON COLUMN other_effects.delta IS 'As in effects.';
COMMENT ON COLUMN other_effects.delta_low IS 'As in effects.';
COMMENT ON COLUMN other_effects.delta_high IS 'As in effects.';
COMMENT ON COLUMN other_effects.p IS 'As in effects.';

CREATE VIEW judged_arms AS
SELECT c.task, arm, strength, kind, method, parent
FROM choices c JOIN judged_vectors v ON name = arm WHERE coalesce(v.task, c.task) = c.task;
COMMENT ON VIEW judged_arms IS 'Each judged vector (arm) on each task that it is meant for, at the strength that dev chose, with its kind, method and parent.';
