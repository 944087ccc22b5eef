"""The data card: ``README.md``, written from the data whenever a dataset changes."""
