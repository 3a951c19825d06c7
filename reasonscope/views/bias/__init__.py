"""The fixed-bias study as sentences, tables and charts."""
