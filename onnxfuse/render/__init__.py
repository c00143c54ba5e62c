"""Records as text: each record becomes a `Document`, and each format writes any document."""
