"""The Hugging Face Hub: reading datasets from it, and pushing datasets and models to it."""
