"""Policies: PPL and its baselines."""
