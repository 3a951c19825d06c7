CREATE TABLE models (
    model VARCHAR NOT NULL,
    weights VARCHAR,
    dtype VARCHAR NOT NULL
);
COMMENT ON TABLE models IS 'The local models of the study, as they were run. Added in format 2.';
COMMENT ON COLUMN models.model IS 'Hub id or folder.';
COMMENT ON COLUMN models.weights IS 'The commit on the hub; or, for a folder, a hash of the content of its weights, config and tokenizer.';
COMMENT ON COLUMN models.dtype IS 'The precision of all its work, with auto resolved.';
