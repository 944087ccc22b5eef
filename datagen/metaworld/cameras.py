"""Two cameras for each task, which ``benchmarks/visibility`` checks. Importing this does not load the simulator."""

from typing import NamedTuple

from data_cards.base.errors import unknown_name

VIEWS = ("side", "corner")

Point = tuple[float, float, float]


class Camera(NamedTuple):
    azimuth: float
    """The way that it looks, in degrees: 90 is away from the robot, 180 to the robot's left, and 270 at the robot."""
    elevation: float
    target: Point
    distance: float


def _pair(side: tuple[float, float], corner: tuple[float, float], target: Point, distance: float) -> list[Camera]:
    return [Camera(*direction, target, distance) for direction in (side, corner)]


# The side camera looks along the table, so that a wall is seen edge on and hides nothing.
_OPEN_TABLE = _pair((170, -24), (330, -38), (0, 0.69, 0.14), 0.9)
_GROUPS = {
    # What stands at the far edge faces the robot, so both cameras are on the robot's side of it.
    "button-press button-press-wall coffee-pull coffee-push drawer-close drawer-open handle-press handle-pull "
    "plate-slide-back": _pair((165, -24), (22, -32), (0, 0.66, 0.15), 0.9),
    "basketball button-press-topdown button-press-topdown-wall coffee-button door-lock door-unlock faucet-close "
    "faucet-open window-close window-open": _pair((158, -22), (12, -24), (0, 0.66, 0.22), 0.95),
    "door-close door-open": _pair((130, -26), (22, -26), (-0.03, 0.64, 0.18), 1.1),
    "hammer": _pair((160, -24), (8, -22), (0.1, 0.62, 0.12), 0.95),
    # These look into a net or a shelf.
    "plate-slide soccer": _pair((140, -22), (25, -22), (0, 0.72, 0.12), 0.9),
    "shelf-place": _pair((120, -14), (42, -12), (0, 0.74, 0.2), 0.95),
    # The hand goes high.
    "disassemble lever-pull": _pair((190, -20), (235, -28), (0.03, 0.68, 0.23), 1.05),
    # Steep enough to see into a hole or a bin, or the face of a dial.
    "dial-turn hand-insert pick-out-of-hole sweep-into": _pair((170, -42), (225, -45), (0, 0.72, 0.11), 0.85),
    "bin-picking": _pair((260, -38), (150, -35), (0, 0.68, 0.1), 0.85),
    # These move along the table, so they are seen across it.
    "handle-press-side handle-pull-side peg-insert-side peg-unplug-side plate-slide-back-side plate-slide-side": _pair(
        (138, -24), (235, -35), (-0.05, 0.62, 0.14), 0.95
    ),
    "stick-pull": _pair((135, -26), (8, -22), (0.2, 0.58, 0.17), 1.0),
    "stick-push sweep": _pair((275, -24), (135, -26), (0.2, 0.6, 0.15), 0.95),
}
_CAMERAS = {task: cameras for tasks, cameras in _GROUPS.items() for task in tasks.split()}


def camera_of(task: str, view: str) -> Camera:
    return _CAMERAS.get(task, _OPEN_TABLE)[VIEWS.index(known_view(view))]


def known_view(view: str) -> str:
    if view not in VIEWS:
        raise unknown_name("view", view, VIEWS)
    return view
