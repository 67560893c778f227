"""How a row is laid out in a store's value."""
