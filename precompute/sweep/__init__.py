"""Asking a task under many arms: replies, their readouts, and the effects on the score."""
