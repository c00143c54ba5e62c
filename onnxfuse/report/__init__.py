"""Plain records of what was done and measured."""
