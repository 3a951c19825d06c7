CREATE TABLE trained_vectors (
    vector VARCHAR NOT NULL,
    objective VARCHAR NOT NULL,
    task VARCHAR,
    contrast VARCHAR,
    items INTEGER NOT NULL,
    dev_items INTEGER NOT NULL,
    layer INTEGER,
    step INTEGER NOT NULL,
    steps INTEGER NOT NULL
);
COMMENT ON TABLE trained_vectors IS 'Each vector that was fitted by gradient, and what dev chose for it. Added in format 2.';
COMMENT ON COLUMN trained_vectors.vector IS 'Name of the vector.';
COMMENT ON COLUMN trained_vectors.objective IS 'answer, preference or reward.';
COMMENT ON COLUMN trained_vectors.task IS 'The task that it was trained on, if any.';
COMMENT ON COLUMN trained_vectors.contrast IS 'Or else the contrast whose pairs it was trained on.';
COMMENT ON COLUMN trained_vectors.items IS 'Items or pairs that it was fitted to.';
COMMENT ON COLUMN trained_vectors.dev_items IS 'Those that stopped the training.';
COMMENT ON COLUMN trained_vectors.layer IS 'The layer that was kept; NULL if it acts at several.';
COMMENT ON COLUMN trained_vectors.step IS 'The step whose weights were kept.';
COMMENT ON COLUMN trained_vectors.steps IS 'Steps taken in all.';

CREATE TABLE training (
    vector VARCHAR NOT NULL,
    layer INTEGER,
    step INTEGER NOT NULL,
    epoch DOUBLE NOT NULL,
    train_loss DOUBLE,
    dev_loss DOUBLE NOT NULL,
    dev_score DOUBLE NOT NULL,
    length DOUBLE NOT NULL
);
COMMENT ON TABLE training IS 'Every check of a training on dev, for each layer that was tried. Added in format 2.';
COMMENT ON COLUMN training.vector IS 'Name of the vector.';
COMMENT ON COLUMN training.layer IS 'The layer tried; NULL if it acts at several.';
COMMENT ON COLUMN training.step IS 'Steps taken so far; 0 is the unsteered model.';
COMMENT ON COLUMN training.epoch IS 'The same, in passes over the train items.';
COMMENT ON COLUMN training.train_loss IS 'The mean since the last check, without the KL term.';
COMMENT ON COLUMN training.dev_loss IS 'The ranking loss, or minus the reward. The lowest is kept.';
COMMENT ON COLUMN training.dev_score IS 'The share of pairs that are ranked rightly; for reward, the mean score of greedy replies.';
COMMENT ON COLUMN training.length IS 'The vector''s length as a share of the residual norm, summed over its layers.';

CREATE TABLE _training_states (
    job VARCHAR NOT NULL,
    round INTEGER NOT NULL,
    state BLOB
);
COMMENT ON TABLE _training_states IS 'What a training resumes from. Added in format 2.';
COMMENT ON COLUMN _training_states.job IS 'A hash of the training''s inputs.';
COMMENT ON COLUMN _training_states.round IS 'The round that led to it, from 0.';
COMMENT ON COLUMN _training_states.state IS 'The weights and the optimiser''s state; NULL after the last round.';
