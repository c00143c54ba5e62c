"""Whether a candidate is the same as its original. See docs/parity-internals.md."""
