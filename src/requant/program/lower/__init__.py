"""From the nodes of a lifted graph to a program. `graph.lower` is the way in."""
