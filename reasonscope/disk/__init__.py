"""Files on this machine: safe writing, the cache, and hashes of weights and code."""
