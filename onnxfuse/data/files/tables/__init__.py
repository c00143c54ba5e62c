"""Files with one example a row: CSV, TSV, JSON Lines and plain text."""
