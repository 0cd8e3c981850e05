"""Half precision, with power-of-two factors that keep every tensor in range."""
