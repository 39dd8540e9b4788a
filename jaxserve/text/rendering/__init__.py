"""What a chat template needs around it, so that all of a conversation reaches the model as text."""
