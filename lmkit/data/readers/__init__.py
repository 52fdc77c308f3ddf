"""Readers for users' files: text, tables, JSON and Parquet, compressed or not."""
