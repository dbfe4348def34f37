"""What `deploy` writes, and the services that it has each machine run.

A machine gets a copy of `services.py` and all that it imports, so nothing that it imports may need the compiler.
"""
