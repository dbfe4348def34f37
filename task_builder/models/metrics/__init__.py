"""Metrics, as statistics that devices add up and the server turns into one number."""
