"""What a model's inputs and outputs mean."""
