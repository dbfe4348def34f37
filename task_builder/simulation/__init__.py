"""Runs a bundle's own round graphs on local data. `simulating.simulate` is the way in."""
