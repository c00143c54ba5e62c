"""Finds how much of a mode's steps the budget allows."""
