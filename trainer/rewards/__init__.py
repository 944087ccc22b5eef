"""Reward models: ReCouPLe and its baselines."""
