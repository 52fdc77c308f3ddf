"""Checkpoints: the file format, the save folder, sharded files, and loading weights into a model."""
