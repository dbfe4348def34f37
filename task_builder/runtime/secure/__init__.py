"""What the parties to secure aggregation share. docs/secure-aggregation.md is the protocol."""

SEED_BYTES, SEALED_BYTES = 32, 80
