"""Puts a task's figures into the report's messages, with their sentences."""
