"""The first paper's Lemmas 4.1 and 4.2: the constructions of its Appendices B and C, tried on random points."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linprog
from torch import Tensor, nn
from torch.testing import assert_close


def opposite_bound(S: Tensor, q: Tensor, q0: float) -> tuple[Tensor, float]:
    """Lemma 4.1, by the construction of Appendix B: slide the hyperplane Q = (q, q0) to the far side of S.

    S lies on one side of both Q and the new P (Eq. 11), at the same distance, so S alone cannot choose between them.
    Yet if Q separates S from some S' (Eq. 8), P does not (Eq. 14).
    """
    heights = S @ q + q0
    return q, q0 - float(heights.min() + heights.max())


def rival_projection(S: Tensor, p: Tensor) -> tuple[nn.Module, Tensor, float]:
    """Lemma 4.2, by the construction of Appendix C: the identity f, and a hyperplane P = (p, p0) that bounds f(S).

    f(S) lies on one side of P (Eq. 11), as g(S) does for a projection g that separates S from S'. So S alone cannot
    choose between f and g. Yet if S and S' are not linearly separable, no hyperplane parts f(S) from f(S') (Eq. 8).
    """
    f = nn.Identity()
    return f, p, 1 - float((f(S) @ p).min())


@pytest.mark.parametrize("seed", range(10))
def test_lemma_4_1(seed):
    torch.manual_seed(seed)
    points, q, q0 = torch.randn(60, 3).double(), torch.randn(3).double(), 0.1
    S, other = points[points @ q + q0 > 0], points[points @ q + q0 < 0]
    S, other = (S, other) if seed % 2 else (other, S)
    p, p0 = opposite_bound(S, q, q0)
    assert len((S @ p + p0).sign().unique()) == 1  # Eq. 11 holds for P, as it does for Q
    assert_close((S @ p + p0).abs().min(), (S @ q + q0).abs().min())  # with the same margin
    assert ((S @ q + q0).outer(other @ q + q0) < 0).all()  # Eq. 8
    assert ((S @ p + p0).outer(other @ p + p0) > 0).all()  # Eq. 14


def is_separable(S, other):
    """Eq. 8, as a linear program: is there a plane with S at 1 or more, and the others at -1 or less?"""
    sides = torch.cat([-F.pad(S, (0, 1), value=1), F.pad(other, (0, 1), value=1)])
    return linprog(np.zeros(sides.shape[1]), sides.numpy(), -np.ones(len(sides)), bounds=(None, None)).success


@pytest.mark.parametrize("seed", range(10))
def test_lemma_4_2(seed):
    def g(x):
        return x.square().sum(1, keepdim=True)

    torch.manual_seed(seed)
    points = torch.randn(200, 3).double()
    S, other = points[g(points)[:, 0] > 3], points[g(points)[:, 0] < 2]  # a shell, and the ball inside it
    f, p, p0 = rival_projection(S, torch.randn(3).double())
    assert (g(S) - 2.5 > 0).all() and (f(S) @ p + p0 > 0).all()  # Eq. 11 holds for both projections
    assert is_separable(g(S), g(other)) and not is_separable(f(S), f(other))  # Eq. 8 only for g
