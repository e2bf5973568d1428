"""Generic table reading for any source: files and DataFrames to a `RawTable`, and parsers of its columns.

This package imports nothing from a source's layout.
"""
