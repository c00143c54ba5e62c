"""`--prune`: removes heads and channels, and refits what remains. See docs/pruning.md."""
