"""Matching regions and committing rewrites. It knows no particular rule."""
