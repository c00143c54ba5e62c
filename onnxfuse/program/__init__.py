"""The user's own program, which supplies the inputs and judges the result. See docs/programs.md."""
