"""The columns of a stored episode's ``observations`` and ``actions``."""

_POSE = ("x", "y", "z", "qw", "qx", "qy", "qz")
_JOINTS = range(1, 8)

ACTION_FIELDS = [*(f"arm_target_{joint}" for joint in _JOINTS), "gripper"]
OBSERVATION_FIELDS = [
    *(f"arm_angle_{joint}" for joint in _JOINTS),
    *(f"finger_{side}" for side in ("left", "right")),
    *(f"arm_velocity_{joint}" for joint in _JOINTS),
    *(f"hand_{axis}" for axis in _POSE),
    *(f"goal_{axis}" for axis in "xyz"),
    *(f"cube{slot}_{name}" for slot in (0, 1) for name in (*_POSE, "half_size", "red", "green", "blue")),
]
