"""Compiles a spec and a model into a differentially private federated learning task."""
