"""The task `sentence_prediction`: classification and regression for texts and pairs of texts."""
