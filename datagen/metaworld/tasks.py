"""Meta-World's 50 tasks: their names and sentences. Importing this module does not load the simulator."""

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
ACTION_FIELDS = ["move_x", "move_y", "move_z", "grip"]
HAND, OBJECT, GOAL = slice(0, 3), slice(4, 7), slice(36, 39)


def sibling(task: str) -> str | None:
    """The same task with or without a wall, where there is one."""
    other = task.removesuffix("-wall") if task.endswith("-wall") else f"{task}-wall"
    return other if other in INSTRUCTIONS else None
