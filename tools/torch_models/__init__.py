"""PyTorch models to check the translation with. They need torch, transformers, peft and opacus."""
