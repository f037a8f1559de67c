"""The plain data that all other packages share, and its text."""
