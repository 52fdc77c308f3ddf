"""The classes and functions that a fairseq plugin imports. They keep fairseq's names and arguments."""
