"""How much worse a candidate is, in the terms of each budget."""
