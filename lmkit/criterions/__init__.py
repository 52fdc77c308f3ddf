"""Criterions score a batch as sums; the trainer divides them by their counts over the whole update."""
