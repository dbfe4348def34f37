"""One round: its graphs, its noise, its checkpoints, and who may take part."""
