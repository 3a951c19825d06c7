CREATE TABLE _weights_tried (
    position INTEGER NOT NULL,
    complementary_weight DOUBLE NOT NULL,
    subspace_weight DOUBLE NOT NULL,
    cosine DOUBLE NOT NULL
);
COMMENT ON TABLE _weights_tried IS 'The rows of weight_choice before dev is asked. Added in format 2.';
COMMENT ON COLUMN _weights_tried.position IS 'As in weight_choice.';
COMMENT ON COLUMN _weights_tried.complementary_weight IS 'As in weight_choice.';
COMMENT ON COLUMN _weights_tried.subspace_weight IS 'As in weight_choice.';
COMMENT ON COLUMN _weights_tried.cosine IS 'As in weight_choice.';

CREATE TABLE weight_choice (
    position INTEGER NOT NULL,
    complementary_weight DOUBLE NOT NULL,
    subspace_weight DOUBLE NOT NULL,
    cosine DOUBLE NOT NULL,
    chosen BOOLEAN NOT NULL,
    items INTEGER,
    gain DOUBLE,
    gain_low DOUBLE,
    gain_high DOUBLE,
    sound BOOLEAN
);
COMMENT ON TABLE weight_choice IS 'The weights of the refinement that dev chose among. It is empty if the study set them. Added in format 2.';
COMMENT ON COLUMN weight_choice.position IS '0 is the start, which keeps the vectors apart and stands unless a rival is clearly better. The others are its rivals.';
COMMENT ON COLUMN weight_choice.complementary_weight IS 'Weight of the complementary loss.';
COMMENT ON COLUMN weight_choice.subspace_weight IS 'Weight of the subspace loss.';
COMMENT ON COLUMN weight_choice.cosine IS 'The largest cosine between two tasks'' vectors.';
COMMENT ON COLUMN weight_choice.chosen IS 'Whether the complementary vectors have these weights.';
COMMENT ON COLUMN weight_choice.items IS 'Dev items, over all tasks, on which this rival met the start.';
COMMENT ON COLUMN weight_choice.gain IS 'Its main measure on dev minus the start''s, as a mean over tasks.';
COMMENT ON COLUMN weight_choice.gain_low IS 'Lower end of its paired 95% interval, widened for the number of rivals.';
COMMENT ON COLUMN weight_choice.gain_high IS 'Upper end.';
COMMENT ON COLUMN weight_choice.sound IS 'False if, on some task, it loses the fluency or the usable answers that the start keeps. It cannot win then.';
