"""What can be known about a graph, and the low-level ways to edit one."""
