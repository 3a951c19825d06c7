CREATE TABLE saes (
    role VARCHAR NOT NULL,
    name VARCHAR NOT NULL,
    layer INTEGER NOT NULL,
    width INTEGER NOT NULL,
    origin VARCHAR NOT NULL,
    trained_on VARCHAR,
    neuronpedia VARCHAR,
    config VARCHAR NOT NULL
);
COMMENT ON TABLE saes IS 'The sparse autoencoders used. Weights that are not published lie in the run''s files folder.';
COMMENT ON COLUMN saes.role IS 'What it serves: subspace, features, higher (the features of vectors that act above the other''s layer) or bias.';
COMMENT ON COLUMN saes.name IS 'release:id if published, else a hash of its contents.';
COMMENT ON COLUMN saes.layer IS 'The block whose output it reads.';
COMMENT ON COLUMN saes.width IS 'Number of features.';
COMMENT ON COLUMN saes.origin IS 'published, folder or trained.';
COMMENT ON COLUMN saes.trained_on IS 'The model that it was trained on, which may be the base model.';
COMMENT ON COLUMN saes.neuronpedia IS 'Its model/source on Neuronpedia, if it has one.';
COMMENT ON COLUMN saes.config IS 'Its SAELens configuration, as JSON.';

CREATE TABLE sae_fit (
    role VARCHAR NOT NULL,
    task VARCHAR NOT NULL,
    setting VARCHAR NOT NULL,
    replies INTEGER NOT NULL,
    tokens BIGINT NOT NULL,
    explained_variance DOUBLE,
    active DOUBLE
);
COMMENT ON TABLE sae_fit IS 'How well each SAE fits this run''s activations.';
COMMENT ON COLUMN sae_fit.role IS 'The SAE, by its role.';
COMMENT ON COLUMN sae_fit.task IS 'Name of the task.';
COMMENT ON COLUMN sae_fit.setting IS 'pairs (on train), or the test replies of unsteered, naive or complementary steering. For the role bias: the layer.';
COMMENT ON COLUMN sae_fit.replies IS 'Replies read.';
COMMENT ON COLUMN sae_fit.tokens IS 'Tokens read.';
COMMENT ON COLUMN sae_fit.explained_variance IS '1 minus squared error over variance.';
COMMENT ON COLUMN sae_fit.active IS 'Mean number of active features a token.';

CREATE TABLE subspaces (
    task VARCHAR NOT NULL,
    live INTEGER NOT NULL,
    candidates INTEGER NOT NULL,
    cap INTEGER NOT NULL,
    features INTEGER[] NOT NULL,
    rank INTEGER NOT NULL
);
COMMENT ON TABLE subspaces IS 'The SAE features that span each task''s subspace.';
COMMENT ON COLUMN subspaces.task IS 'Name of the task.';
COMMENT ON COLUMN subspaces.live IS 'Features that fire on its pairs.';
COMMENT ON COLUMN subspaces.candidates IS 'Those whose success-to-failure ratio reaches the quantile.';
COMMENT ON COLUMN subspaces.cap IS 'The most that may be kept (K).';
COMMENT ON COLUMN subspaces.features IS 'The kept features, strongest first.';
COMMENT ON COLUMN subspaces.rank IS 'Dimensions that their decoder directions span.';

CREATE TABLE refinements (
    task VARCHAR NOT NULL,
    variant VARCHAR NOT NULL,
    vector VARCHAR NOT NULL,
    complementary_weight DOUBLE,
    subspace_weight DOUBLE,
    naive_cosine DOUBLE NOT NULL,
    other_cosine DOUBLE NOT NULL,
    outside DOUBLE NOT NULL
);
COMMENT ON TABLE refinements IS 'Each task''s vector under each variant of the refinement.';
COMMENT ON COLUMN refinements.task IS 'Name of the task.';
COMMENT ON COLUMN refinements.variant IS 'naive, complementary, no-complementary, no-subspace, neither, random-subspace or grid. Where dev chose the weights, also paper and apart (the start), unless they were chosen.';
COMMENT ON COLUMN refinements.vector IS 'Name of the vector. Variants with equal weights share one.';
COMMENT ON COLUMN refinements.complementary_weight IS 'Weight of the complementary loss.';
COMMENT ON COLUMN refinements.subspace_weight IS 'Weight of the subspace loss.';
COMMENT ON COLUMN refinements.naive_cosine IS 'Cosine with the task''s naive vector.';
COMMENT ON COLUMN refinements.other_cosine IS 'Mean cosine with the other tasks'' vectors of this variant.';
COMMENT ON COLUMN refinements.outside IS 'Share of its squared length outside the task''s SAE subspace.';

CREATE TABLE ablations (
    task VARCHAR NOT NULL,
    vector VARCHAR NOT NULL,
    strength DOUBLE NOT NULL,
    items INTEGER NOT NULL,
    score DOUBLE NOT NULL,
    delta DOUBLE NOT NULL,
    delta_low DOUBLE,
    delta_high DOUBLE
);
COMMENT ON TABLE ablations IS 'Greedy test scores of the vectors in refinements, all on the same items.';
COMMENT ON COLUMN ablations.task IS 'Name of the task.';
COMMENT ON COLUMN ablations.vector IS 'Name of the vector.';
COMMENT ON COLUMN ablations.strength IS 'The strength tested.';
COMMENT ON COLUMN ablations.items IS 'Number of items.';
COMMENT ON COLUMN ablations.score IS 'Mean score.';
COMMENT ON COLUMN ablations.delta IS 'Score minus the complementary vector''s.';
COMMENT ON COLUMN ablations.delta_low IS 'Lower end of its paired 95% interval.';
COMMENT ON COLUMN ablations.delta_high IS 'Upper end.';

CREATE TABLE top_features (
    task VARCHAR NOT NULL,
    setting VARCHAR NOT NULL,
    feature INTEGER NOT NULL,
    mean DOUBLE NOT NULL
);
COMMENT ON TABLE top_features IS 'The 100 most active features of each task and setting, on test replies.';
COMMENT ON COLUMN top_features.task IS 'Name of the task.';
COMMENT ON COLUMN top_features.setting IS 'unsteered, naive or complementary.';
COMMENT ON COLUMN top_features.feature IS 'Index in the SAE whose role is features.';
COMMENT ON COLUMN top_features.mean IS 'Mean activation over reply tokens.';

CREATE VIEW coactivation AS
WITH totals AS (SELECT task, setting, sum(mean) AS total FROM top_features GROUP BY ALL)
SELECT a.task AS task_a, a.setting AS setting_a, b.task AS task_b, b.setting AS setting_b,
    count(y.feature) AS shared,
    2 * coalesce(sum(least(x.mean, y.mean)) FILTER (y.feature IS NOT NULL), 0) / (a.total + b.total) AS similarity
FROM totals a CROSS JOIN totals b
JOIN top_features x ON x.task = a.task AND x.setting = a.setting
LEFT JOIN top_features y ON y.task = b.task AND y.setting = b.setting AND y.feature = x.feature
GROUP BY a.task, a.setting, a.total, b.task, b.setting, b.total;
COMMENT ON VIEW coactivation IS 'For each two settings (task_a, setting_a, task_b, setting_b): how many top features are shared, and their similarity, which is twice the sum of the smaller means over the sum of all means.';

CREATE TABLE feature_deltas (
    task VARCHAR NOT NULL,
    setting VARCHAR NOT NULL,
    baseline VARCHAR NOT NULL,
    feature INTEGER NOT NULL,
    before DOUBLE NOT NULL,
    after DOUBLE NOT NULL
);
COMMENT ON TABLE feature_deltas IS 'The features that rise and fall most from one setting to the next.';
COMMENT ON COLUMN feature_deltas.task IS 'Name of the task.';
COMMENT ON COLUMN feature_deltas.setting IS 'naive or complementary.';
COMMENT ON COLUMN feature_deltas.baseline IS 'The setting that it is compared with: unsteered or naive.';
COMMENT ON COLUMN feature_deltas.feature IS 'Index in the SAE whose role is features.';
COMMENT ON COLUMN feature_deltas.before IS 'Mean activation under the baseline.';
COMMENT ON COLUMN feature_deltas.after IS 'Mean activation under the setting.';

CREATE TABLE feature_neighbours (
    task VARCHAR NOT NULL,
    feature INTEGER NOT NULL,
    other_task VARCHAR NOT NULL,
    measure VARCHAR NOT NULL,
    neighbour INTEGER NOT NULL,
    similarity DOUBLE NOT NULL
);
COMMENT ON TABLE feature_neighbours IS 'For each boosted feature, the nearest of each other task''s top features under naive steering.';
COMMENT ON COLUMN feature_neighbours.task IS 'The task whose steering boosts it.';
COMMENT ON COLUMN feature_neighbours.feature IS 'The boosted feature.';
COMMENT ON COLUMN feature_neighbours.other_task IS 'The task whose top features were searched.';
COMMENT ON COLUMN feature_neighbours.measure IS 'decoder, explanation, or contexts for an SAE without explanations.';
COMMENT ON COLUMN feature_neighbours.neighbour IS 'The nearest one, which may be the feature itself.';
COMMENT ON COLUMN feature_neighbours.similarity IS 'Cosine of decoder directions, or of the texts'' TF-IDF vectors.';

CREATE TABLE feature_contexts (
    sae VARCHAR NOT NULL,
    feature INTEGER NOT NULL,
    reply_id BIGINT NOT NULL,
    activation DOUBLE NOT NULL,
    before VARCHAR NOT NULL,
    token VARCHAR NOT NULL,
    after VARCHAR NOT NULL
);
COMMENT ON TABLE feature_contexts IS 'Where in this run''s replies the listed features fire most.';
COMMENT ON COLUMN feature_contexts.sae IS 'Name of the SAE.';
COMMENT ON COLUMN feature_contexts.feature IS 'Index of the feature.';
COMMENT ON COLUMN feature_contexts.reply_id IS 'The reply. On a likelihood task, the text is that of the item''s unsteered reply.';
COMMENT ON COLUMN feature_contexts.activation IS 'Activation at the token.';
COMMENT ON COLUMN feature_contexts.before IS 'Text before the token.';
COMMENT ON COLUMN feature_contexts.token IS 'The token.';
COMMENT ON COLUMN feature_contexts.after IS 'Text after it.';

CREATE TABLE feature_directions (
    sae VARCHAR NOT NULL,
    feature INTEGER NOT NULL,
    direction SMALLINT[] NOT NULL
);
COMMENT ON TABLE feature_directions IS 'The decoder rows of the listed features of SAEs that are not published, so that this file alone can steer with them. Added in format 2.';
COMMENT ON COLUMN feature_directions.sae IS 'Name of the SAE.';
COMMENT ON COLUMN feature_directions.feature IS 'Index of the feature.';
COMMENT ON COLUMN feature_directions.direction IS 'Its decoder row, scaled to a length of 32,767 and rounded.';

CREATE TABLE feature_explanations (
    sae VARCHAR NOT NULL,
    feature INTEGER NOT NULL,
    explanations VARCHAR[] NOT NULL,
    promoted VARCHAR[] NOT NULL,
    suppressed VARCHAR[] NOT NULL,
    density DOUBLE
);
COMMENT ON TABLE feature_explanations IS 'What Neuronpedia said of the listed features when the run was made.';
COMMENT ON COLUMN feature_explanations.sae IS 'Name of the SAE.';
COMMENT ON COLUMN feature_explanations.feature IS 'Index of the feature.';
COMMENT ON COLUMN feature_explanations.explanations IS 'Descriptions, mostly written by models; may be empty.';
COMMENT ON COLUMN feature_explanations.promoted IS 'Tokens whose logits it raises most.';
COMMENT ON COLUMN feature_explanations.suppressed IS 'Tokens whose logits it lowers most.';
COMMENT ON COLUMN feature_explanations.density IS 'Share of tokens on which it fires, in Neuronpedia''s corpus.';
