"""Removes the work whose results nothing reads."""
