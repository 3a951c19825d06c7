"""How a reply is scored."""
