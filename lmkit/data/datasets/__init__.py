"""Datasets, which turn stored token ids into samples: blocks of text, masking, sentence pairs and sliding windows."""
