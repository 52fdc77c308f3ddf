"""The data pipeline: reading files, tokenizing, storing ids, and making batches. Nothing here imports torch."""
