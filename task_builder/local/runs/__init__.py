"""The options, data, folder and metrics that simulate, rehearse and tune share."""
