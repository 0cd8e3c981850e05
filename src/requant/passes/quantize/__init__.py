"""New scales and zero points, for activations and for weights."""
