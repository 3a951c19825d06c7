"""How stages run: their parts, the workers that do them, and the folder that keeps them."""
