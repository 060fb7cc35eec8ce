"""The stages from a loaded model to a staged bundle. They need torch."""
