"""Rules that say an op again in TFLite built-ins. The table of them is in `rewrite`."""
