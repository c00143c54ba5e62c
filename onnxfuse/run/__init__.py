"""Runs and times a model, here or in another environment."""
