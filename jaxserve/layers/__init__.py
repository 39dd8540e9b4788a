"""The parts that models are made of.

Shapes: T tokens, D model width, F hidden width, H query heads, G KV heads, K head size, V vocabulary.
"""
