"""Learning from scratch, by asking a teacher about the learner's own rollouts."""
