"""Gives each worker a machine of its own, with a default Linux NFS mount of the sandbox.

The sandbox's real files are the server's files. Each machine has caches in front of them, which expire by the workers'
clock. `.ci/nfs` runs a script for each behaviour on a real kernel, and the suite compares this model with the kernel's
answers. Where the two could differ, the model gives the server's current answer and not a stale one. A real client can
give that answer too, since it may drop its caches at any time.
"""
