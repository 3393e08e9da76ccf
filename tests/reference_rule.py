"""The three outer rules for one whole tensor at a time, written from their definitions in double precision."""

import torch

# The rate, the momentum and its warm-up.
CONSTANTS = {"spectral": (1.0, 0.6, 0), "mean": (0.7, 0.9, 1000), "isotropic": (2.0, 0.8, 300)}


def flattened(mean, steps):
    """By a singular value decomposition, with Newton-Schulz's polynomial applied to the values themselves."""
    left, values, right = torch.linalg.svd(mean.double().flatten(1), full_matrices=False)
    if not values.any():
        return mean
    flat = values / values.norm()
    for _ in range(steps):
        flat = 3.4445 * flat - 4.775 * flat**3 + 2.0315 * flat**5
    return ((left * flat * (values @ flat / (flat @ flat))) @ right).view(mean.shape).to(mean.dtype)


def sketched(mean):
    sums = torch.zeros(1021, dtype=torch.float64)
    for number, fold in enumerate(mean.flatten().split(1021)):
        for _ in range(3):
            number = (number ^ number >> 15) * 0x2C1B3C6D % 2**32
        sums[: len(fold)] += fold if number < 2**31 else -fold
    return sums


class ReferenceRule:
    def __init__(self, merge=None, lr=None, momentum=None, warmup=None, optimizer=None, block_values=None):
        given = (lr, momentum, warmup)
        self.merge = merge or ("spectral" if given == (None,) * 3 and not optimizer else "mean")
        self.lr, self.momentum, self.warmup = (
            usual if own is None else own for own, usual in zip(given, CONSTANTS[self.merge], strict=True)
        )
        self.is_spectral = self.merge == "spectral"
        self.brakes = self.is_spectral or (self.merge == "isotropic" and lr is momentum is optimizer is None)
        self.optimizer, self.block_values = optimizer, block_values
        self.custom, self.velocity, self.trust, self.past = {}, {}, {}, {}

    def parts_of_round(self, index):
        """0 after the opening."""
        return (8, 4, 2, 2)[index] if self.is_spectral and index < 4 else 0

    def update(self, name, weights, mean, replicas, step, ending=None):
        """What is to be subtracted from `weights`."""
        if self.optimizer:
            return self._custom_update(name, weights, self._merged(name, mean, replicas))
        if not (self.block_values and self._is_matrix(mean)):
            return self._block_update(name, mean, replicas, step, ending)
        count = max(1, len(mean) // (self.block_values // mean[0].numel()))
        blocks = mean.tensor_split([len(mean) * index // count for index in range(1, count)])
        return torch.cat([self._block_update((name, n), d, replicas, step, ending) for n, d in enumerate(blocks)])

    def _is_matrix(self, mean):
        sides = mean.flatten(1).shape if mean.dim() > 1 and self.merge != "mean" else (0,)
        return min(sides) > self.is_spectral

    def _merged(self, key, d, replicas):
        safe = (0.7 if self.is_spectral else 0.35) if self.brakes else 1
        if not self._is_matrix(d):
            return safe * d
        if self.brakes and (now := sketched(d)).any():
            rise = 0.5 * now @ self.past.get(key, 0 * now) / (now @ now) + 0.025
            self.trust[key] = min(1, max(0, self.trust.get(key, 1) + min(0.05, float(rise))))
        self.past[key] = 0.9 * self.past.get(key, 0) + sketched(d)
        trust = self.trust.get(key, 1)
        boosted = 0.2 * d + 0.9 * replicas**0.4 * flattened(d, 3) if self.is_spectral else flattened(d, 5)
        return trust * boosted + (1 - trust) * safe * d

    def _block_update(self, key, d, replicas, step, ending):
        merged = d if ending else self._merged(key, d, replicas)
        momentum = self.trust.get(key, 1) * self.momentum * (min(1, step / self.warmup) if self.warmup else 1)
        velocity = self.velocity.pop(key, 0)
        if ending:
            return d if ending == "after steps" else d - self.lr * momentum * velocity
        moved = d != 0 if self.is_spectral else 1
        self.velocity[key] = (momentum * velocity + merged) * moved
        return self.lr * (merged + momentum * self.velocity[key]) * moved

    def _custom_update(self, name, weights, gradient):
        before, weights.grad = weights.clone(), gradient
        self.custom.setdefault(name, self.optimizer([weights])).step()
        update = before - weights
        weights.copy_(before)
        return update
