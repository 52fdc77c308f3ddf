"""Scripts for working on lmkit. They are not installed."""
