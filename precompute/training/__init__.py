"""Fitting a vector by gradient: its examples, its objectives, and the rounds of a fit."""
