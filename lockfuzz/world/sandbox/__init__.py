"""The temporary folder in which a target keeps its files, and how it is reset."""
