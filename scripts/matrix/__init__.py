"""The parts of runtime_matrix.py, which tests/runtimes uses too."""
