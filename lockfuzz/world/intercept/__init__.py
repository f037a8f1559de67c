"""What happens when a worker makes a system call: a script for each family of calls."""
