"""What sampling should keep, in plain NumPy."""

import numpy as np


def softmax(logits):
    mass = np.exp(logits.astype(np.float64) - logits.max())
    return mass / mass.sum()


def kept_by_sorting(logits, temperature, min_p, top_k, top_p):
    probability = softmax(logits / temperature)
    keep = probability >= min_p * probability.max()
    if top_k:
        keep &= logits >= np.sort(logits)[-top_k]
    order = np.argsort(-logits, kind="stable")
    mass = np.cumsum((probability * keep)[order]) / (probability * keep).sum()
    if top_p < 1:
        keep[order[np.searchsorted(mass, top_p) + 1 :]] = False
    return keep & np.isfinite(logits)
