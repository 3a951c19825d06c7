"""The ways to make a vector."""
