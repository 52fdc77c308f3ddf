"""The task `token_classification`: a tag for each word, as for named entities and parts of speech."""
