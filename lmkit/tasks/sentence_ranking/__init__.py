"""The task `sentence_ranking`: multiple choice."""
