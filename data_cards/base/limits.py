"""Every limit on what a user gives. Each is far above what real work needs, and is checked before memory is spent.

``docs/limits.md`` lists them.
"""

import math
import os

UNPACKED_GB = 4.0
"""An imported file, at the size of its float32 arrays. ``--max-gb`` moves it."""

NESTING = 100
"""Levels of lists and objects in JSON or YAML."""

SEED = 2**32 - 1
PAIRS = 10_000_000
"""Of one task and split."""
EPISODES = 1_000_000
"""Of one task and split."""

PLANNED_PAIRS = EPISODES // 2
"""Of one task and split, where each pair has two planned episodes of its own."""
EPISODE_LENGTH = 500
"""Steps in an episode or segment, where the simulator itself allows no more."""
LEAST_NOISE, NOISE = 1e-6, 1000
"""Of ``--noise``, and the latter of ``--disturbance``, in units of an action that runs from -1 to 1."""
WORKERS = 10_000
WORKERS_PER_CORE = 2
"""A higher ``--workers`` starts no more processes than this on one machine."""

IMAGE_SIZE = 1024
"""The side of a rendered frame, in pixels."""

UPDATES = 1_000_000_000
BATCH_SIZE = 1_048_576
HIDDEN_SIZE = 16_384
FOLDS = 100
CONTEXT = 1000
CHUNK = 200
GPU_GB = 300
"""The memory that a model and its batch may need on a machine that has a GPU."""
TABLE_SEEDS = 1000

DOCUMENT_MB = 64
"""A manifest, a card, a run's config or a progress record."""
JSON_VALUES = 4_000_000
"""In one JSON document."""
YAML_VALUES = 200_000
"""In a card's YAML, with its aliases expanded."""
COLUMNS = 1_000_000
"""Of an imported file's observations and actions together."""
DISCRETE_ACTIONS = 4096
"""A model has a column for each."""
PAIR_BYTES = 3_000
"""What each imported pair counts towards ``UNPACKED_GB``, beside its arrays."""
FPS = 1000
"""The frame rate of a video."""

SHEET_GB = 0.25
"""A sheet of labels or an order file: about a million exported pairs. ``annotate --max-gb`` moves it for a sheet."""
SHEET_LINES = 10_000_000
SHEET_ROW = 2_000_000
"""Characters in one row of either, which is also all that limits a reason there."""
BUDGET = 1_000_000_000
"""Questions, in ``--budget``."""
TEACHER_BATCH = 4096
"""Comparisons that a teacher is asked at a time."""
MODEL_FRAMES = 64
"""Of one segment, in a call to a vision-language model."""
MODEL_TOKENS = 100_000
PROMPT = 20_000
"""Characters."""
CONCURRENCY = 256
RETRIES = 100
TIMEOUT = 86_400
"""Seconds."""
REPLY_MB = 2
KNOWN_REASONS = 2_000
"""The commonest training sentences that a reward model keeps, for reading new ones."""
SAC_TASKS = 32
"""With ``--behavior sac``, whose checkpoints wait in one progress record."""


def raised_limit(size: int) -> str:
    """The flag that lets in a file which counts as ``size`` bytes."""
    return f"--max-gb {math.ceil(size / 1e8) / 10:g}"


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
