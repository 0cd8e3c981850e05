"""Tell what a model is, what runs on integers, and why the rest does not. Nothing is changed."""
