CREATE TABLE feature_shifts (
    task VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    sae VARCHAR NOT NULL,
    feature INTEGER NOT NULL,
    before DOUBLE NOT NULL,
    after DOUBLE NOT NULL,
    explained_variance DOUBLE
);
COMMENT ON TABLE feature_shifts IS 'The features that rise and fall most under each contrast and imported vector, at its chosen strength. Added in format 2.';
COMMENT ON COLUMN feature_shifts.task IS 'Name of the task.';
COMMENT ON COLUMN feature_shifts.arm IS 'Name of the vector.';
COMMENT ON COLUMN feature_shifts.sae IS 'Name of the SAE, which reads at or above the vector''s highest layer.';
COMMENT ON COLUMN feature_shifts.feature IS 'Index of the feature.';
COMMENT ON COLUMN feature_shifts.before IS 'Mean activation over the unsteered test replies.';
COMMENT ON COLUMN feature_shifts.after IS 'Mean activation under the vector: over its own replies, or on a likelihood task over the unsteered ones'' tokens.';
COMMENT ON COLUMN feature_shifts.explained_variance IS 'The share of the variance that the SAE explains under the vector.';

CREATE VIEW feature_changes AS
SELECT task, v.name AS arm, if(baseline = 'unsteered', baseline, parent) AS baseline, s.name AS sae,
    feature, before, after, explained_variance
FROM feature_deltas JOIN sae_fit USING (task, setting) JOIN saes s USING (role)
JOIN judged_vectors v USING (task) WHERE role = 'features' AND kind = setting
UNION ALL
SELECT task, arm, 'unsteered', sae, feature, before, after, explained_variance FROM feature_shifts;
COMMENT ON VIEW feature_changes IS 'feature_deltas and feature_shifts together, for every judged vector: task, arm, the arm that is its baseline, sae, feature, before, after and explained_variance. A vector without rows has a note of the kind no_features.';
