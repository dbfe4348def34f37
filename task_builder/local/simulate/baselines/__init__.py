"""What a private run is compared with: the task without noise, the pooled data, and each site alone."""
