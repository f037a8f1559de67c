"""This package has the plain data types that all other packages share, and formats them as text."""
