"""Examples: read from the user's files, or invented."""
