"""Runtimes behind one small interface; samples; ways to watch and time a model."""
