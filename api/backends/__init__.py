"""Backend drivers, which build, validate and time a staged bundle."""
