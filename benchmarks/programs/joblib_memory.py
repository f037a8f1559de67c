"""Races calls of one function through joblib's cache on disk."""

import joblib


def squares(count):
    return [number**2 for number in range(count)]


def operation(path):
    return joblib.Memory(path, verbose=0).cache(squares)(5)
