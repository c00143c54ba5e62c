"""What a model's outputs are: their kinds, parts and precision, and whether they say anything."""
