"""Plain colours that tell things apart. Meta-World's own are mostly wood on wood, and textures are slow to draw."""

from typing import Any

import numpy as np

GOAL_RGBA = (0.0, 0.9, 0.1, 1.0)
YELLOW, _PALE, _BLUE = (1.0, 0.8, 0.0), (0.85, 0.85, 0.8), (0.3, 0.45, 0.8)
_TABLE, _HOLE = (0.42, 0.33, 0.26), (0.06, 0.06, 0.08)
_GLASS = (0.6, 0.6, 0.7, 0.25)

_BY_MATERIAL = {
    "table_wood": _TABLE,
    "basic_floor": (0.3, 0.3, 0.32),
    "wall_metal": (0.4, 0.4, 0.42),
    **dict.fromkeys(("wall_brick", "hmr_wood", "peg_block_wood", "shelf_wood"), _PALE),
    **dict.fromkeys(("box_wood", "drawer_beige", "therm_metal_green", "window_red", "dl_metal2"), _BLUE),
    **dict.fromkeys(("block_wood", "block_red", "obj_green", "asmbly_green", "puck_black", "plug_black"), YELLOW),
    **dict.fromkeys(("dl_metal", "drawer_white", "window_white", "stick_blue", "bskt_orange"), YELLOW),
    **dict.fromkeys(("faucet_red", "hmr_red", "hdlprs_red", "dial_red", "btn_red", "lever_blue"), YELLOW),
    **dict.fromkeys(("btn_yellow", "dial_metal"), _BLUE),
}
_BY_BODY = dict.fromkeys(("obj", "mug", "top_link", "cmbutton", "nail_link"), YELLOW)
_BY_TASK_AND_BODY = {
    ("peg-insert-side", "peg"): YELLOW,
    ("assembly", "asmbly_peg"): YELLOW,
    ("assembly", "peg"): _BLUE,
    ("disassemble", "asmbly_peg"): YELLOW,
    ("disassemble", "peg"): _BLUE,
    ("coffee-button", "mug"): _PALE,
    ("coffee-pull", "cmbutton"): _PALE,
    ("coffee-push", "cmbutton"): _PALE,
    ("door-lock", "door_link"): _BLUE,
    ("door-unlock", "door_link"): _BLUE,
    ("reach", "obj"): _PALE,
    ("reach-wall", "obj"): _PALE,
}
_WITH_HOLE = ("hand-insert", "pick-out-of-hole", "sweep-into")


def paint(model: Any, task: str) -> None:
    """Most objects and handles become yellow, walls pale, and the bottom of a hole dark. Only the goal is green."""
    for geom in map(model.geom, range(model.ngeom)):
        body, material = model.body(geom.bodyid[0]).name, model.material(geom.matid[0]).name if geom.matid >= 0 else ""
        color = _BY_TASK_AND_BODY.get((task, body)) or _BY_BODY.get(body) or _BY_MATERIAL.get(material)
        if task in _WITH_HOLE and body == "tablelink" and np.allclose(geom.size[:2], (0.7, 0.4)):
            color = _HOLE  # The slab under the table's top, which shows through the hole.
        if color:
            geom.matid, geom.rgba = -1, (*color, 1)
        elif (task, body) == ("coffee-button", "cm_link"):
            geom.matid, geom.rgba = -1, _GLASS  # A pressed button is wholly inside the machine.
