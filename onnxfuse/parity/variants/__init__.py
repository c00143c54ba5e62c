"""Edited copies of a model, which show what the plain comparison cannot."""
