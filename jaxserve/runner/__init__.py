"""Runs the engine's plans on a device.

Shapes: T tokens and S rows in a step, R request slots, D model width, V vocabulary, and W the most tokens that a row
can sample: one, and one more for each draft.
"""
