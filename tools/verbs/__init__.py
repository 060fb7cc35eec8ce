"""One module per command. Each imports the API inside its function, so that `--help` stays fast."""
