"""Damages small models by degrees, and judges each budget's verdict by the task's own metric."""
