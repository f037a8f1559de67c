"""The systematic search: every action once in every new state, shallow first. Its first depth is the sweep."""
