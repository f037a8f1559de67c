"""Runs generated system calls plainly and in the workers' world, and compares the results."""
