"""What the built-in scorers use to read a reply. Nothing here registers a scorer."""
