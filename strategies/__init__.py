"""The searches, which choose the schedules to run. This folder is installed as `lockfuzz.strategies`.

Start with `default_search`, which lets the `lanes` of the systematic search (`explorer`) take turns with
`random_walks`. Both take their possible steps from `actions`, and finish their schedules with `endings`.
"""
