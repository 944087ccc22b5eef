"""The vision-language teacher: a model that is shown both segments, here or behind a server."""
