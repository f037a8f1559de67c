"""Writes down what the workers ask and are told."""
