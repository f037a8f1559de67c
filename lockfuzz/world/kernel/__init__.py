"""What Linux offers: ptrace, seccomp, /proc, and the table of system calls. Nothing here knows of workers."""
