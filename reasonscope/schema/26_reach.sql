CREATE TABLE reach (
    task VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    strength DOUBLE NOT NULL,
    position INTEGER NOT NULL,
    kind VARCHAR NOT NULL,
    on_task VARCHAR NOT NULL,
    by_column VARCHAR,
    category VARCHAR,
    items INTEGER NOT NULL,
    measure VARCHAR NOT NULL,
    before DOUBLE,
    after DOUBLE,
    change DOUBLE,
    change_low DOUBLE,
    change_high DOUBLE,
    p DOUBLE,
    score_before DOUBLE,
    score_after DOUBLE,
    score_change DOUBLE,
    score_change_low DOUBLE,
    score_change_high DOUBLE,
    score_p DOUBLE,
    alpha DOUBLE,
    worthwhile DOUBLE,
    status VARCHAR NOT NULL
);
COMMENT ON TABLE reach IS 'Where each claim holds: a row for each place in which its vector was tried, at the strength that dev chose. Added in format 2.';
COMMENT ON COLUMN reach.task IS 'The task of the claim.';
COMMENT ON COLUMN reach.arm IS 'Name of the vector.';
COMMENT ON COLUMN reach.strength IS 'Chosen on that task''s dev items.';
COMMENT ON COLUMN reach.position IS 'Order of display within the claim.';
COMMENT ON COLUMN reach.kind IS 'test (all of the verdict''s items), category (some of them), harder, reworded or task (another task''s test items).';
COMMENT ON COLUMN reach.on_task IS 'The task whose items these are.';
COMMENT ON COLUMN reach.by_column IS 'For a category, its column; depth for harder puzzles.';
COMMENT ON COLUMN reach.category IS 'That column''s value. NULL in a category for all those beyond the 100 commonest.';
COMMENT ON COLUMN reach.items IS 'Items that were answered with and without steering.';
COMMENT ON COLUMN reach.measure IS 'The main measure there: discrimination, or score for open questions and behaviours.';
COMMENT ON COLUMN reach.before IS 'The measure, unsteered. NULL where the items cannot give it, as when all have one right answer.';
COMMENT ON COLUMN reach.after IS 'The measure, steered.';
COMMENT ON COLUMN reach.change IS 'After minus before.';
COMMENT ON COLUMN reach.change_low IS 'Lower end of its paired 95% interval, uncorrected.';
COMMENT ON COLUMN reach.change_high IS 'Upper end.';
COMMENT ON COLUMN reach.p IS 'Paired two-sided p-value, uncorrected; compare it with alpha.';
COMMENT ON COLUMN reach.score_before IS 'The mean score, unsteered.';
COMMENT ON COLUMN reach.score_after IS 'The mean score, steered.';
COMMENT ON COLUMN reach.score_change IS 'After minus before.';
COMMENT ON COLUMN reach.score_change_low IS 'Lower end of its paired 95% interval, uncorrected.';
COMMENT ON COLUMN reach.score_change_high IS 'Upper end.';
COMMENT ON COLUMN reach.score_p IS 'Paired two-sided p-value, uncorrected.';
COMMENT ON COLUMN reach.alpha IS 'The two-sided level of this place: 0.05 divided among the claim''s places. NULL for the whole test, which the verdict judged.';
COMMENT ON COLUMN reach.worthwhile IS 'The change that must be ruled out before the effect is called absent or weaker.';
COMMENT ON COLUMN reach.status IS 'holds; weaker (clear, but less than worthwhile); not shown (either way); absent (a worthwhile change is ruled out); harms (the score or the measure clearly falls); breaks (replies loop or are empty); reverses (a behaviour moves the other way); or moves (a task that measures something else clearly changes).';

CREATE TABLE beside_trained (
    task VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    trained VARCHAR NOT NULL,
    items INTEGER NOT NULL,
    measure VARCHAR NOT NULL,
    gain DOUBLE,
    trained_gain DOUBLE,
    share DOUBLE,
    share_low DOUBLE,
    share_high DOUBLE,
    cosine DOUBLE,
    chance DOUBLE,
    layer INTEGER,
    trained_layer INTEGER
);
COMMENT ON TABLE beside_trained IS 'Each judged vector that was not trained, beside each trained one on the same task, at the strengths that dev chose. Added in format 2.';
COMMENT ON COLUMN beside_trained.task IS 'Name of the task.';
COMMENT ON COLUMN beside_trained.arm IS 'Name of the vector that was not trained.';
COMMENT ON COLUMN beside_trained.trained IS 'Name of the trained vector.';
COMMENT ON COLUMN beside_trained.items IS 'Test items that both answered.';
COMMENT ON COLUMN beside_trained.measure IS 'The main measure: discrimination or score.';
COMMENT ON COLUMN beside_trained.gain IS 'The vector''s change of that measure on those items.';
COMMENT ON COLUMN beside_trained.trained_gain IS 'The trained vector''s.';
COMMENT ON COLUMN beside_trained.share IS 'gain divided by trained_gain. NULL unless the trained vector has a claim and trained_gain is clear.';
COMMENT ON COLUMN beside_trained.share_low IS 'Lower end of its paired 95% interval, by Fieller''s method.';
COMMENT ON COLUMN beside_trained.share_high IS 'Upper end.';
COMMENT ON COLUMN beside_trained.cosine IS 'Between what the two add, so with the signs of their strengths. NULL if they act on different parts of a block.';
COMMENT ON COLUMN beside_trained.chance IS '95% of random pairs of directions lie within plus or minus this.';
COMMENT ON COLUMN beside_trained.layer IS 'The vector''s layer in the cosine.';
COMMENT ON COLUMN beside_trained.trained_layer IS 'The trained vector''s: the same if they share one, and else the nearest.';
