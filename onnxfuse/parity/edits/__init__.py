"""Confirms the edits that are meant to change a model's interface."""
