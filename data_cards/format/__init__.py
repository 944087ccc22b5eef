"""What a dataset is: its records, their columns, the manifest, and what older formats leave unsaid."""
