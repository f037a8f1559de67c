"""Learns each process once, so that schedules can be played in memory.

Given the same answers, a process makes the same requests. So all that it can do is a tree (`tree`), whose nodes are
requests and whose edges are answers. What the processes share is small enough to be a pure function (`model`). Every
real run adds to the tree and checks both (`learn`), and together they play a schedule with no process (`predict`).
"""
