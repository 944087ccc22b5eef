"""Any Gymnasium environment, acted in by Stable-Baselines3 checkpoints, random actions or a user's functions."""
