"""Bringing data in from other tools, and handing it to them."""
