"""What `optimize` does when its first result does not verify, or loses too much."""
