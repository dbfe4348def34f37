"""What a site keeps for itself."""
