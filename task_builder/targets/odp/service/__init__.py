"""ODP's task builder HTTP API.

    server (app, pool) ─starts→ fork server ─forks→ supervisor ─forks→ worker

The server never imports TensorFlow or parses a request. The fork server imports everything, once, and runs nothing.
Each request gets a supervisor, which enforces the limits, and a worker, which builds and then exits.
"""
