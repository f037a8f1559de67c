"""A run's folder: writes it from findings and results alone, and reads earlier ones."""
