"""The labels of a verdict. `reasonscope.evidence` has the rules that give them."""

IMPROVES = "improves reasoning"
MOVES = "moves the behaviour"
BIAS = "shifts a bias"
FORMAT = "changes the format"
HARMS = "harms"
READOUT = "changes only the readout"
NO_EVIDENCE = "no evidence"
CLAIMS = (IMPROVES, MOVES)  # these must beat every random direction

MEANINGS = {
    IMPROVES: "more is right, beyond chance, preference and every random direction",
    MOVES: "its rate or mean score changes, beyond preference and every random direction",
    BIAS: "a preference for a label, position, word or length moves, with no gain shown",
    FORMAT: "how replies are written changes, with no gain shown",
    HARMS: "the answers get worse, or the text breaks down",
    READOUT: "the effect shows when the model is made to choose, but not in its own replies",
    NO_EVIDENCE: "no change passed the tests, which does not show that there is none",
}
