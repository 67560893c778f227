"""A regular package, so that it wins over any installed one that is also called `tests`."""
