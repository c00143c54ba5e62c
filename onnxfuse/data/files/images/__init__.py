"""Turns image files into inputs, as transformers' image processors do."""
