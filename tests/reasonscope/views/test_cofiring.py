"""Which features fire on the same tokens, on planted peaks."""

from browser import links, plain

from reasonscope.store import Results
from reasonscope.views import cofiring, features

# Features 1 and 2 peak at one place, 3 on the same word elsewhere, and 4 on another word.
PLANTED = """DELETE FROM feature_contexts; DELETE FROM feature_shifts;
INSERT INTO feature_shifts SELECT 'deductive', 'tone', name, feature, 1, after, 0.5 FROM saes,
    (VALUES (1, 5), (2, 0), (3, 2), (4, 3)) t(feature, after) WHERE role = 'features';
INSERT INTO feature_contexts
SELECT name, feature, (SELECT min(reply_id) FROM replies), 1, before, token, '' FROM saes, (
    VALUES (1, 'so', ' grey'), (2, 'so', ' grey'), (2, 'a', ' day'), (3, '', 'grey'), (4, 'so', '!')
) t(feature, before, token) WHERE role = 'features'"""


def test_features_are_grouped_by_token_and_one_goes_to_live(altered, show):
    with Results(folder := altered("run", PLANTED)) as run:
        sae = features.sae_for_vector(run, "deductive", "tone")
        moved = features.deltas(run, sae, "deductive", "tone")
        known = features.meanings(run, sae["name"], [1, 2, 3, 4])
        shared = cofiring.shared_tokens(run, sae["name"], moved, known)
        near = cofiring.companions(run, sae["name"], 1).table
        assert cofiring.companions(run, sae["name"], 4) is None
    assert shared.title == (
        "3 of these 4 features fire most on the same token, “grey”: steering raises 2 and lowers 1"
    )
    assert shared.table["Feature"].tolist() == [1, 3, 2]
    assert near.to_numpy().tolist() == [[2, "“grey”", 0.5, 1], [3, "“grey”", 1, 0]]

    app = show("features", [folder], task="deductive", vector="tone", feature="3")
    assert shared.title in plain(app.subheader) and "Feature 3: fires on" in plain(app.subheader)
    sent = str(links(app)["Steer with it in Live"])
    assert sae["name"] in sent and "3" in sent.partition("feature")[2]
