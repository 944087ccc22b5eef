"""Other libraries' recordings, with one file for each format."""
