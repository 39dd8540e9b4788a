"""Between text and token ids: templates, defaults, detokenising and stops. The server and `LLM` share all of it."""
