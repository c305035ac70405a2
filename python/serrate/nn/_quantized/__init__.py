"""Copies of the modules whose tables are quantised, for serving."""
