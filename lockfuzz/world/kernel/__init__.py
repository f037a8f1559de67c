"""Wraps what Linux offers: ptrace, seccomp, /proc and the system call table. This package knows nothing of workers."""
