"""Judges that are programs: simulated ones, a user's own, and the reasons that they give."""
