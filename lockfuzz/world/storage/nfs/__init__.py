"""Simulates a separate machine for each worker, which mounts the sandbox over NFS with Linux's default options.

The sandbox's real files play the part of the server's files. Each machine has its own caches of them, which expire on
the virtual clock.

To check this model, `.ci/nfs` runs a script for each behaviour on a real kernel, and the test suite compares the
results. Where a real client might give either a stale answer or a fresh one, the model gives the fresh one. That is
always a possible answer, since a real client may drop its caches at any time.
"""
