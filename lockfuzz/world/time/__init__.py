"""The virtual time, on the workers' clocks and on their files."""
