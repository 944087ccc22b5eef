"""``pref-train reproduce``: a paper's table, from its datasets to its plot."""
