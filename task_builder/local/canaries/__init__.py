"""`build_task audit`: measures ε on a bundle's own graphs, with made-up participants and no data."""
