"""Keeps the target from changing anything outside the run: files, servers and other processes.

Each module decides on one kind of system call, from its arguments alone. Such a decision is a `Ruling`. `guard` applies
the rulings, through the tracer where there is one and through seccomp's notifications where there is none.
"""
