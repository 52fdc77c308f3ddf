"""Base classes and scores that several tasks share."""
