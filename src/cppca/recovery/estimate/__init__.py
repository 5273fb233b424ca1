"""How wrong a recovery is, estimated without the original."""
