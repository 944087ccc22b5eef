"""Motion plans for the Panda. Only this package touches mplib."""
