"""Gives each worker a machine of its own, with a default Linux NFS mount of the sandbox.

The sandbox's real files are the server's. Each machine has caches in front of them, which follow the workers' clock.
`.ci/nfs` runs a script for each behaviour on a real kernel, and the suite holds this model against its answers. Where
the two could differ, the model gives the true answer, which a real client can give too since it may drop its caches.
"""
