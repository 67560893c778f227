"""The trainable table, its state, and the forms in which that is saved."""
