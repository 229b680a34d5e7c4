"""Other implementations of the cases that `attnkit bench` times."""
