"""The task `span_qa`: extractive question answering."""
