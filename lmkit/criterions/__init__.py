"""The losses. A criterion returns sums, which the trainer divides by their counts over the whole update."""
