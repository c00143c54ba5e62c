"""The inputs that models are run on: read from the user's files, or invented."""
