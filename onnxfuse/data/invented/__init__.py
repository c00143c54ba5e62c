"""Invents inputs that a model accepts."""
