"""The host machine: its GPU, libraries, processes, memory and files."""
