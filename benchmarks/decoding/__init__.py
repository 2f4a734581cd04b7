"""Language and speech models that decode a token at a time."""
