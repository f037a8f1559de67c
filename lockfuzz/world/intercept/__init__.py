"""Decides what happens when a traced worker makes a system call.

Each family of calls has a *script*: a generator that yields to the tracer whenever the call is to run or the thread is
to stay stopped. The tracer sends the call's result back into the generator.
"""
