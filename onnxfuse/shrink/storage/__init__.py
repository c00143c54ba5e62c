"""`fp16` and `int8`: weights that are stored narrow, and widened at load."""
