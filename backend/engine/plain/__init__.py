"""Running rows through transformers' own forward pass, for models beyond the fast engine."""
