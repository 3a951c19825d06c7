"""Clients of other servers: hosted models, Neuronpedia and the live backend."""
