"""Comparing finished runs: what they differ in, and whether their results differ by more than chance."""
