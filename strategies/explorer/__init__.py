"""The systematic search. It learns each process once, and interleaves the processes in memory.

Given the same answers, a process makes the same requests. So all that it can do is a tree (`tree`), whose nodes are
requests and whose edges are answers. What the processes share is small enough to be a pure function (`model`). Together
they play a step with no process (`steps`), and the search tries every step, breadth-first (`search`). It makes a real
run only to reach an edge that is unknown, or to confirm a break. Each run adds to the tree (`follower`), and
is checked against it (`comparison`).

The nearest published work is reads-value-from model checking (Agarwal and others, CAV 2021). The bounds are CHESS's.
"""
