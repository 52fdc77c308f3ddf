"""The data folder on disk: indexed arrays, the manifest, and how they are written."""
