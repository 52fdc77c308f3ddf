"""The task `sentence_embedding`: one vector for each text, so that similar texts lie close together."""
