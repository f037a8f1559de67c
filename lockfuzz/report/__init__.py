"""This package writes the report folder of a run from its findings and results alone, and reads earlier runs."""
