"""A run: the data that it reads, its folder, its curves and its card."""
