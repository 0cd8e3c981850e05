"""What follows from the model itself."""
