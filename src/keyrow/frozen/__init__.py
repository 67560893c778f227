"""A model in standard torch ops, which runs where keyrow is not installed."""
