"""What steering changes inside a model: attention heads and SAE features."""
