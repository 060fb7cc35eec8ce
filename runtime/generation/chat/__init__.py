"""Convert a chat to token ids."""
