"""Says what a history breaks. Pure functions: nothing here touches a process or a file."""
