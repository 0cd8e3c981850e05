"""Which nodes between Q/DQ pairs are one integer kernel. Nothing here changes a graph."""
