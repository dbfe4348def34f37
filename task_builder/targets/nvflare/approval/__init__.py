"""What a site's steward does before a job may run there: look it over, and allow it in the site's own kit."""
