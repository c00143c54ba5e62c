"""Finds the first place where a candidate departs from the original."""
