"""Meta-World's 50 tasks: their names, sentences and cameras. Importing this module does not load the simulator."""

from typing import NamedTuple

INSTRUCTIONS = {
    "assembly": "pick up the nut and put it on the peg",
    "basketball": "drop the ball into the basket",
    "bin-picking": "move the object from one bin into the other",
    "box-close": "put the lid on the box",
    "button-press": "press the button",
    "button-press-topdown": "press the button from above",
    "button-press-topdown-wall": "get past the wall and press the button from above",
    "button-press-wall": "get past the wall and press the button",
    "coffee-button": "press the button on the coffee machine",
    "coffee-pull": "pull the mug away from the coffee machine",
    "coffee-push": "push the mug under the coffee machine",
    "dial-turn": "turn the dial",
    "disassemble": "lift the nut off the peg",
    "door-close": "close the door",
    "door-lock": "lock the door",
    "door-open": "open the door",
    "door-unlock": "unlock the door",
    "drawer-close": "close the drawer",
    "drawer-open": "open the drawer",
    "faucet-close": "turn the faucet off",
    "faucet-open": "turn the faucet on",
    "hammer": "hammer the nail in",
    "hand-insert": "put the object down into the hole",
    "handle-press": "press the handle down",
    "handle-press-side": "press the handle down from the side",
    "handle-pull": "pull the handle up",
    "handle-pull-side": "pull the handle up from the side",
    "lever-pull": "pull the lever up",
    "peg-insert-side": "insert the peg into the hole from the side",
    "peg-unplug-side": "pull the peg out sideways",
    "pick-out-of-hole": "lift the object out of the hole",
    "pick-place": "pick up the object and move it to the goal",
    "pick-place-wall": "pick up the object and move it past the wall to the goal",
    "plate-slide": "slide the plate into the goal",
    "plate-slide-back": "slide the plate out of the goal",
    "plate-slide-back-side": "slide the plate sideways out of the goal",
    "plate-slide-side": "slide the plate sideways into the goal",
    "push": "push the object to the goal",
    "push-back": "pull the object back to the goal",
    "push-wall": "push the object past the wall to the goal",
    "reach": "move the gripper to the goal",
    "reach-wall": "move the gripper past the wall to the goal",
    "shelf-place": "put the object on the shelf",
    "soccer": "kick the ball into the goal",
    "stick-pull": "use the stick to pull the jug to the goal",
    "stick-push": "use the stick to push the jug to the goal",
    "sweep": "sweep the object off the table",
    "sweep-into": "sweep the object into the hole",
    "window-close": "close the window",
    "window-open": "open the window",
}
PAPER_TASKS = ("pick-place", "pick-place-wall", "push-wall")
PAPER_HOLDOUT = ("push",)

HORIZON = 250
FPS = 80
MAX_REWARD = 10.0
VALUE_DISCOUNT = 0.99

_FRAME = [
    *(f"hand_{axis}" for axis in "xyz"),
    "gripper_opening",
    *(f"{body}_{part}" for body in ("object", "object2") for part in ("x", "y", "z", "q0", "q1", "q2", "q3")),
]
OBSERVATION_FIELDS = [*_FRAME, *(f"previous_{name}" for name in _FRAME), "goal_x", "goal_y", "goal_z"]
ROBOT_FIELDS = [*_FRAME[:4], *(f"previous_{name}" for name in _FRAME[:4])]
ACTION_FIELDS = ["move_x", "move_y", "move_z", "grip"]
HAND, OBJECT, GOAL = slice(0, 3), slice(4, 7), slice(36, 39)


def sibling(task: str) -> str | None:
    """The same task with or without a wall, where there is one."""
    other = task.removesuffix("-wall") if task.endswith("-wall") else f"{task}-wall"
    return other if other in INSTRUCTIONS else None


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
# ``benchmarks/visibility`` checks what each camera shows.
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
    return _CAMERAS.get(task, _OPEN_TABLE)[VIEWS.index(view)]
