"""Plants faults in real models, for scripts/mutations.py."""
