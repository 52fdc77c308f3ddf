"""Base classes and evaluation metrics that several tasks share."""
