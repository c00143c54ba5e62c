"""Makes a file smaller without changing a result."""
