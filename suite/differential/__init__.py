"""This package runs generated system calls in plain processes and in traced workers, and compares the results."""
