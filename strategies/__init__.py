"""The searches, which choose the schedules to run. This folder is installed as `lockfuzz.strategies`.

Start with `default_search`, which runs the sweep and then alternates between the `systematic` search and
`random_walks`. The `exhaustive` package is a separate search that tries every schedule within given bounds. All of the
searches take their possible steps from `actions`, and finish their schedules with the functions in `endings`.
"""
