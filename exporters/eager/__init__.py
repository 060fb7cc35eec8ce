"""Running a module in eager PyTorch, and explaining why it fails."""
