"""Readers for the user's input files: text, tables, JSON and Parquet, compressed or not."""
