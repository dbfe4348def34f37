"""`rehearse`: a bundle's job on a real NVFlare, all on this machine."""
