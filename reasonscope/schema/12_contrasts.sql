CREATE TABLE contrast_checks (
    contrast VARCHAR NOT NULL,
    vector VARCHAR NOT NULL,
    layer INTEGER NOT NULL,
    method VARCHAR NOT NULL,
    pool VARCHAR NOT NULL,
    positives INTEGER NOT NULL,
    negatives INTEGER NOT NULL,
    held_out INTEGER NOT NULL,
    stability DOUBLE,
    letter_cosine DOUBLE,
    unbalanced_letter_cosine DOUBLE,
    details VARCHAR
);
COMMENT ON TABLE contrast_checks IS 'What each contrast''s vectors were made from, and how far to trust them: a row for each method and candidate layer. Added in format 2.';
COMMENT ON COLUMN contrast_checks.contrast IS 'Its name in the study.';
COMMENT ON COLUMN contrast_checks.vector IS 'Name of the judged vector, also in the rows of its candidates. Joining vectors on name and layer keeps the chosen one.';
COMMENT ON COLUMN contrast_checks.layer IS 'The layer; the lowest, for a vector that acts at several.';
COMMENT ON COLUMN contrast_checks.method IS 'How the activations became a vector.';
COMMENT ON COLUMN contrast_checks.pool IS 'The tokens that were read: answer, mean, last or last_prompt_token.';
COMMENT ON COLUMN contrast_checks.positives IS 'Examples on the positive side. For a table, the number of pairs.';
COMMENT ON COLUMN contrast_checks.negatives IS 'Examples on the negative side.';
COMMENT ON COLUMN contrast_checks.held_out IS 'Rows that were left out because they are dev or test questions of a task that judges the vector.';
COMMENT ON COLUMN contrast_checks.stability IS 'Mean cosine between the vectors from two random halves of the rows. Near 1: other rows would give the same vector. Near 0 or below: it is noise. NULL with fewer than four rows.';
COMMENT ON COLUMN contrast_checks.letter_cosine IS 'Size of its cosine with the direction from one answer letter to another; the largest, with more than two letters. Near 1: it only picks a letter. NULL where the answers are not letters.';
COMMENT ON COLUMN contrast_checks.unbalanced_letter_cosine IS 'The same for the vector that the method gives without balancing the letters.';
COMMENT ON COLUMN contrast_checks.details IS 'What the method chose, in words, such as an SAE feature or attention heads.';
