"""Gradients of replies' log-probabilities with respect to steering vectors.

Only the steered positions, from the steered layer up, need gradients. So each prompt is read once,
its keys and values are kept, and any number of vectors run as further queries on them.
"""
