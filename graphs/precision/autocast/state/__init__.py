"""Static analysis of the recurrent state of a model that is deployed with `feedback`."""
