"""Grouping samples into batches, and making the batches in the background before they are needed."""
