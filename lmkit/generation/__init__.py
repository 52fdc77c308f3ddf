"""Generating text from a model: greedy search, sampling and streaming."""
