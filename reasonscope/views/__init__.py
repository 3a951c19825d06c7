"""Stored results as sentences, tables and charts, for the pages and for reports."""
