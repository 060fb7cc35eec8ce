"""Deploy a matrix of models, precisions and GPUs from one configuration file."""
