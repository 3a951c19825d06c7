CREATE TABLE ranking (
    task VARCHAR NOT NULL,
    rank INTEGER NOT NULL,
    arm VARCHAR NOT NULL,
    variant VARCHAR NOT NULL,
    strength DOUBLE NOT NULL,
    measure VARCHAR NOT NULL,
    direction INTEGER NOT NULL,
    value DOUBLE,
    value_low DOUBLE,
    value_high DOUBLE,
    tied_with INTEGER[] NOT NULL
);
COMMENT ON TABLE ranking IS 'A task''s judged vectors, its strong prompt and no steering, in order on test. Added in format 2.';
COMMENT ON COLUMN ranking.task IS 'Name of the task.';
COMMENT ON COLUMN ranking.rank IS 'The row''s place in its task, from 1.';
COMMENT ON COLUMN ranking.arm IS 'Name of the vector, or unsteered.';
COMMENT ON COLUMN ranking.variant IS 'weak; or strong, for simply prompting.';
COMMENT ON COLUMN ranking.strength IS 'Chosen on dev; 0 when unsteered.';
COMMENT ON COLUMN ranking.measure IS 'What orders the task''s rows: discrimination, with every preference taken out; or score, where there is none.';
COMMENT ON COLUMN ranking.direction IS '1 if higher is better, and -1 if lower is. 0 for a behaviour that may move either way, whose largest move comes first.';
COMMENT ON COLUMN ranking.value IS 'The measure. NULL where this row''s replies cannot give it; the row then comes last.';
COMMENT ON COLUMN ranking.value_low IS 'Lower end of its 95% interval.';
COMMENT ON COLUMN ranking.value_high IS 'Upper end.';
COMMENT ON COLUMN ranking.tied_with IS 'The ranks that the tests do not tell this row from.';

CREATE TABLE ranking_tests (
    task VARCHAR NOT NULL,
    rank INTEGER NOT NULL,
    other_rank INTEGER NOT NULL,
    difference DOUBLE NOT NULL,
    difference_low DOUBLE NOT NULL,
    difference_high DOUBLE NOT NULL,
    p DOUBLE NOT NULL,
    p_holm DOUBLE NOT NULL
);
COMMENT ON TABLE ranking_tests IS 'The paired test of each two rows of a ranking. Added in format 2.';
COMMENT ON COLUMN ranking_tests.task IS 'Name of the task.';
COMMENT ON COLUMN ranking_tests.rank IS 'The earlier row.';
COMMENT ON COLUMN ranking_tests.other_rank IS 'The later row.';
COMMENT ON COLUMN ranking_tests.difference IS 'The earlier row''s measure minus the later one''s, on the prompts that both answered.';
COMMENT ON COLUMN ranking_tests.difference_low IS 'Lower end of its paired 95% interval, uncorrected.';
COMMENT ON COLUMN ranking_tests.difference_high IS 'Upper end.';
COMMENT ON COLUMN ranking_tests.p IS 'Paired two-sided p-value, uncorrected.';
COMMENT ON COLUMN ranking_tests.p_holm IS 'After Holm''s correction for all the pairs of the task. Under 0.05, the two rows differ.';

CREATE TABLE categories (
    task VARCHAR NOT NULL,
    by_column VARCHAR NOT NULL,
    category VARCHAR,
    position INTEGER NOT NULL,
    arm VARCHAR NOT NULL,
    variant VARCHAR NOT NULL,
    strength DOUBLE NOT NULL,
    items INTEGER NOT NULL,
    baseline DOUBLE NOT NULL,
    score DOUBLE NOT NULL,
    change DOUBLE NOT NULL,
    change_low DOUBLE NOT NULL,
    change_high DOUBLE NOT NULL,
    p DOUBLE NOT NULL,
    p_holm DOUBLE NOT NULL
);
COMMENT ON TABLE categories IS 'The greedy test scores of the judged vectors and the strong prompt, for each value of a task''s by columns. Added in format 2.';
COMMENT ON COLUMN categories.task IS 'Name of the task.';
COMMENT ON COLUMN categories.by_column IS 'The column.';
COMMENT ON COLUMN categories.category IS 'Its value. NULL for all those beyond the 100 commonest, taken together.';
COMMENT ON COLUMN categories.position IS 'Order of display: the commonest value first.';
COMMENT ON COLUMN categories.arm IS 'As in ranking.';
COMMENT ON COLUMN categories.variant IS 'As in ranking.';
COMMENT ON COLUMN categories.strength IS 'As in ranking.';
COMMENT ON COLUMN categories.items IS 'Test items with this value that have a score under both this arm and the baseline.';
COMMENT ON COLUMN categories.baseline IS 'Their mean score without steering, under the weak prompt.';
COMMENT ON COLUMN categories.score IS 'Their mean score under this arm.';
COMMENT ON COLUMN categories.change IS 'Score minus baseline.';
COMMENT ON COLUMN categories.change_low IS 'Lower end of its paired 95% interval, uncorrected.';
COMMENT ON COLUMN categories.change_high IS 'Upper end.';
COMMENT ON COLUMN categories.p IS 'Paired two-sided p-value, uncorrected.';
COMMENT ON COLUMN categories.p_holm IS 'After Holm''s correction for all the rows of the task. Under 0.05, the change is clear.';
