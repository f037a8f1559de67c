"""Generated locks, and a judge for them that knows nothing of lockfuzz."""
