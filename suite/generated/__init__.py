"""This package generates small locks and races, and judges them with code that is independent of lockfuzz."""
