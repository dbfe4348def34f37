"""What `init` writes: a starter spec and, for a table that has no model, a starter model."""
