"""Fits a small JAX network to a curve on several ranks, with no torch.

usage: ddpffi run --nproc-per-node 2 train.py [OUTPUT_FOLDER]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import ddpffi

STEPS, BATCH, HIDDEN, LEARNING_RATE = 400, 64, 32, 0.05
Parameters = dict[str, jax.Array]


def initial_parameters() -> Parameters:
    """Return the same starting values on every rank."""
    first, second = jax.random.split(jax.random.key(0))
    return {
        "hidden": jax.random.normal(first, (1, HIDDEN)),
        "bias": jnp.linspace(-2, 2, HIDDEN),
        "output": jax.random.normal(second, (HIDDEN, 1)) / HIDDEN,
    }


def batch_of(step: int) -> tuple[jax.Array, jax.Array]:
    """Return the points of a step, for all ranks together."""
    x = jax.random.uniform(jax.random.key(step + 1), (BATCH, 1), minval=-3, maxval=3)
    return x, jnp.sin(x)


def loss_of(parameters: Parameters, x: jax.Array, y: jax.Array) -> jax.Array:
    """Return these points' part of the batch's mean squared error."""
    predicted = jnp.tanh(x @ parameters["hidden"] + parameters["bias"]) @ parameters["output"]
    return jnp.sum((predicted - y) ** 2) / BATCH


def main() -> None:
    """Train, and save each rank's weights if a folder is given."""
    parameters, loss_and_gradients = initial_parameters(), jax.jit(jax.value_and_grad(loss_of))
    with ddpffi.ProcessGroup.from_env() as group:
        for step in range(STEPS):
            x, y = (each[group.rank :: group.size] for each in batch_of(step))
            loss, gradients = group.all_reduce_tree(loss_and_gradients(parameters, x, y))
            parameters = jax.tree.map(lambda p, g: p - LEARNING_RATE * g, parameters, gradients)
        print(f"rank {group.rank} of {group.size}: loss {loss:.4f}")
        if len(sys.argv) > 1:
            np.savez(f"{sys.argv[1]}/rank-{group.rank}.npz", **parameters)


if __name__ == "__main__":
    main()
