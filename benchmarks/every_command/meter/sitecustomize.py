"""Loaded by every Python process of a metered call. It adds up the seconds spent in physics and in arithmetic.

Each process keeps its sum in a mapped file in ``$METER_DIR``, because workers are stopped without warning.
"""

import functools
import mmap
import os
import sys
import tempfile
from importlib.machinery import PathFinder
from time import perf_counter

METERED = {
    "mujoco": "mj_step mj_forward mj_forwardSkip mj_kinematics mj_makeConstraint mj_Euler mjr_render mjr_readPixels",
    "sapien": "physx.PhysxCpuSystem.step",
    "mplib": "Planner.plan_screw",
    "gymnasium.envs.classic_control.pendulum": "PendulumEnv.step",
    "torch": "nn.functional.linear nn.functional.conv2d nn.functional.scaled_dot_product_attention baddbmm "
    "autograd.backward _fused_adamw_",
}

with tempfile.NamedTemporaryFile(dir=os.environ["METER_DIR"], prefix=f"{os.getpid()}-", delete=False) as file:
    file.truncate(8)
    seconds = memoryview(mmap.mmap(file.fileno(), 8)).cast("d")


def metered(function):
    @functools.wraps(function)
    def call(*arguments, **named):
        began = perf_counter()
        result = function(*arguments, **named)
        seconds[0] += perf_counter() - began
        return result

    return call


class Finder:
    """Wraps a module's functions as soon as it is imported."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in METERED or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_wrap(module):
            execute(module)
            for *owners, attribute in (each.split(".") for each in METERED[name].split()):
                owner = functools.reduce(getattr, owners, module)
                setattr(owner, attribute, metered(getattr(owner, attribute)))

        spec.loader.exec_module = execute_and_wrap
        return spec


sys.meta_path.insert(0, Finder)
