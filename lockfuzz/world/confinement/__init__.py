"""Keeps the target from changing files, servers and processes that do not belong to the lockfuzz run.

Each module looks at the arguments of one kind of system call, and decides whether the call may go ahead. If not, a
`Ruling` gives the result to return instead, or other arguments to use. The module `guard` enforces the decisions,
through the tracer if the process has one, and otherwise through seccomp's notifications.
"""
