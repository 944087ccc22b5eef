"""The local web page on which people label pairs, or look through a dataset."""
