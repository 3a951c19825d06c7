"""What is computed from the engine's rows: likelihoods, patching and shifts of probability."""
