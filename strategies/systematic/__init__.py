"""The systematic search, which tries every action once in every new state, shallow schedules first.

Its first depth is the sweep. Start with `search`, which describes the algorithm and says what each other module does.
"""
