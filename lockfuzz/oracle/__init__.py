"""Decides which invariants a history breaks. The oracle works on plain data, and never touches a process or a file."""
