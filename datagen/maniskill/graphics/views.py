"""The cameras of clips for people. Importing this module does not load SAPIEN."""

Point = tuple[float, float, float]

CLIP_SIZE = 320
VIEWS: dict[str, tuple[Point, Point]] = {
    "front": ((0.56, 0.0, 0.36), (-0.02, 0.0, 0.08)),
    "side": ((0.14, -0.6, 0.36), (-0.02, 0.0, 0.08)),
}
"""Where each stands, and what it looks at."""
