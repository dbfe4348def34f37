"""TFF's FunctionalModel."""
