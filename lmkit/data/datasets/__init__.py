"""Datasets turn stored token ids into samples: blocks, masks, sentence pairs and windows."""
