"""The one loop that rolls a policy out, asks a judge and learns, round after round."""
