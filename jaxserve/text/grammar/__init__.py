"""Structured output and forced tool calls: what is asked for becomes an llguidance grammar, and that a token mask."""
