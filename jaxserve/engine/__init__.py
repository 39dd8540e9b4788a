"""Decides what each step computes. Plain Python and NumPy: the device is behind the `Runner` protocol."""
