"""From a contrast's texts to its vectors: examples, their activations, and the fits."""
