"""Rewrite rules and flatbuffer repairs, for every target that runs on a device."""
