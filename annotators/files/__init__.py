"""Tables that users bring: sheets of labels, and order files."""
