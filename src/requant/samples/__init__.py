"""The user's samples, and inputs that are generated where there are none."""
