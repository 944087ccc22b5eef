"""Each loss against its formula, written out pair by pair with explicit projections."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer.rewards import losses

ALPHA, CONSTRAINT, RATIO, REASON = 0.3, 0.7, 0.2, 1.9
WEIGHTS = {"alpha": ALPHA, "lambda_constraint": CONSTRAINT, "lambda_ratio": RATIO}
LOSSES = {
    "bt": losses.bt,
    "rfp": partial(losses.rfp, lambda_reason=REASON),
    "ec": partial(losses.recouple_ec, **WEIGHTS),
    "ic": partial(losses.recouple_ic, **WEIGHTS),
    "printed": partial(losses.recouple_ic, **WEIGHTS, printed=True),
}


def literal(method, phi, theta, psi, explained, label):
    def bt(z):
        return label * math.log1p(math.exp(-z)) + (1 - label) * math.log1p(math.exp(z))

    along = [(segment @ psi) / (psi @ psi) * psi for segment in phi]
    parallel = [part @ theta for part in along]
    orthogonal = [(segment - part) @ theta for segment, part in zip(phi, along, strict=True)]
    d_r, d_par, d_orth = (phi[0] - phi[1]) @ theta, parallel[0] - parallel[1], orthogonal[0] - orthogonal[1]
    ratio = sum(max(abs(p) / (abs(p) + abs(o) + 1e-8) - ALPHA, 0) for p, o in zip(parallel, orthogonal, strict=True))
    return {
        "bt": bt(d_r),
        "rfp": bt(d_r) + REASON * bt((phi[0] - phi[1]) @ psi),
        "ec": bt(d_par) + CONSTRAINT * d_orth**2 + RATIO * ratio,
        "ic": bt(d_r) + CONSTRAINT * bt(d_par - d_orth) + RATIO * ratio,
        "printed": bt(d_par) + CONSTRAINT * bt(d_par - d_orth) + RATIO * ratio,
    }[method if explained else "bt"]


@pytest.mark.parametrize("method", LOSSES)
@given(seed=st.integers(0, 2**16))
def test_a_loss_matches_its_formula_whichever_side_won(method, seed):
    rng = np.random.default_rng(seed)
    label = rng.choice([0, 0.5, 1], 8)
    columns = [rng.normal(size=(8, 2, 5)), *rng.normal(size=(2, 8, 5)), (rng.random(8) < 0.7) & (label != 0.5), label]
    expected = np.mean([literal(method, *row) for row in zip(*columns, strict=True)])
    phi, theta, psi, explained, label = map(torch.from_numpy, columns)
    for batch in ((phi, theta, psi, explained, label), (phi.flip(1), theta, psi, explained, 1 - label)):
        assert LOSSES[method](losses.RewardBatch(*batch)).item() == pytest.approx(expected)
