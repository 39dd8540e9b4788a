"""The OpenAI-compatible HTTP server. The engine runs in another process, so nothing here imports JAX."""
