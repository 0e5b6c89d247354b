"""Data files of every format, as rows of JSON."""
