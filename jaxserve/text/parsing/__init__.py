"""Splits a reply into reasoning, content and tool calls as it arrives. `formats.py` describes what to look for."""
