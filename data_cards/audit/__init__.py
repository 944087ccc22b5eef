"""The audit: where a dataset could mislead whoever trains or evaluates on it."""
