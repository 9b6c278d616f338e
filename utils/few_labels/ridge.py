"""A linear classifier in closed form: ridge regression onto the classes."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.special import softmax

from selfsight.utils.few_labels.embedding import Projection

LAST_SHARES, STRENGTHS = (0.1, 0.4, 0.9), (0.05, 0.2, 0.8)  # among which the labels choose
TYPICAL_LOGIT = 6.5  # of an image's best class, before any calibration


@dataclass(frozen=True)
class Linear:
    weight: np.ndarray  # (C, K)
    bias: np.ndarray  # (K,)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        return vectors @ self.weight + self.bias

    def towards(self, other: "Linear", fraction: float) -> "Linear":
        return Linear(
            self.weight + fraction * (other.weight - self.weight), self.bias + fraction * (other.bias - self.bias)
        )

    def probabilities(self, vectors: np.ndarray) -> np.ndarray:
        return softmax(self(vectors), axis=1)


@dataclass(frozen=True)
class Ridge:
    """A weighted least-squares problem, to be solved under several penalties."""

    inputs: np.ndarray  # (N, C + 1), with a column of ones
    targets: np.ndarray  # (N, K)
    weights: np.ndarray  # (N,)
    gram: np.ndarray

    @classmethod
    def of(cls, vectors: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> "Ridge":
        inputs, weights = np.column_stack([vectors, np.ones(len(vectors))]), weights / weights.mean()
        return cls(inputs, targets, weights, inputs.T @ (inputs * weights[:, None]))

    def fit(self, penalties: np.ndarray) -> Linear:
        """Its outputs are scaled to serve as logits."""
        solution = self._solve(penalties, self.inputs.T @ (self.targets * self.weights[:, None]))
        solution = (solution * TYPICAL_LOGIT / (self.inputs @ solution).max(1).mean()).astype(np.float32)
        return Linear(solution[:-1], solution[-1])

    def left_out_error(self, penalties: np.ndarray) -> float:
        """The squared error of leave-one-out cross-validation, which for a linear fit needs no second one."""
        influence = self._solve(penalties, self.inputs.T * self.weights)  # (C + 1, N)
        leverage = np.einsum("nc,cn->n", self.inputs, influence)
        residuals = (self.targets - self.inputs @ (influence @ self.targets)) / (1 - leverage).clip(1e-6)[:, None]
        return float(self.weights @ np.square(residuals).sum(1))

    def _solve(self, penalties: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.linalg.solve(self.gram + np.diag([*penalties, 0]), right)


def fit_labels(vectors: np.ndarray, targets: np.ndarray, projection: Projection) -> tuple[Linear, np.ndarray]:
    """Of one-hot `targets`, with every class weighing the same. Also returns the components' shares that won."""
    ridge = Ridge.of(vectors, targets, targets @ (1 / targets.sum(0)))
    candidates = product(map(projection.shares, LAST_SHARES), STRENGTHS)
    shares, strength = min(candidates, key=lambda pair: ridge.left_out_error(pair[1] / pair[0]))
    return ridge.fit(strength / shares), shares
