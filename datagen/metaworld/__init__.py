"""Meta-World rollouts with reward terms, exact log-probs and the values behind regret."""
