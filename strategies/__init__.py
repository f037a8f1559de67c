"""How schedules are chosen. Installed as `lockfuzz.strategies`."""
