"""Draws sections as a page, or in a terminal."""
