"""Takes a bundle's ODP tasks to a task management server, and their artifacts to storage."""
