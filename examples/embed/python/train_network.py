"""One rank that trains a network of two layers in NumPy, under the package's reducer."""

import numpy as np
from softmax import BATCH, CLASSES, PIXELS, STEPS, TRAINING_DIGITS, read_arguments

import ddpffi

HIDDEN, LEARNING_RATE = 32, 0.5
COUNTS = {
    "hidden.weight": HIDDEN * PIXELS,
    "hidden.bias": HIDDEN,
    "output.weight": CLASSES * HIDDEN,
    "output.bias": CLASSES,
}


def by_name(flat: np.ndarray) -> dict[str, np.ndarray]:
    """Return a view of `flat` for each parameter."""
    return dict(zip(COUNTS, np.split(flat, np.cumsum([*COUNTS.values()])[:-1]), strict=True))


def forward(inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the hidden layer's values, and each class's probability."""
    hidden = np.tanh(inputs @ values["hidden.weight"].reshape(HIDDEN, -1).T + values["hidden.bias"])
    scores = hidden @ values["output.weight"].reshape(CLASSES, -1).T + values["output.bias"]
    powers = np.exp(scores - scores.max(1, keepdims=True))
    return hidden, powers / powers.sum(1, keepdims=True)


def finish_layer(name: str, inputs: np.ndarray, slope: np.ndarray) -> None:
    """Write a layer's gradients, and say so."""
    gradients[f"{name}.bias"][:] = slope.sum(0)
    gradients[f"{name}.weight"][:] = (slope.T @ inputs).ravel()
    ddp.mark_ready(f"{name}.bias", f"{name}.weight")


digits, output_folder, backend = read_arguments()
table = np.frombuffer(b"".join(digits), np.uint8).reshape(len(digits), -1)
labels, pixels = table[:, 0], table[:, 1:].astype(np.float32) / 255

with ddpffi.ProcessGroup.from_env(backend=backend) as group:
    places = np.arange(sum(COUNTS.values()))
    weights = (((places**2 + group.rank) % 1009 - 504) / 4096).astype(np.float32)
    slopes = np.zeros_like(weights)
    values, gradients = by_name(weights), by_name(slopes)
    with ddpffi.ArrayDataParallel(values, gradients, process_group=group) as ddp:
        for step in range(STEPS):
            batch = (step * group.size + group.rank) * BATCH % TRAINING_DIGITS + np.arange(BATCH)
            hidden, probabilities = forward(pixels[batch])
            slope = (probabilities - np.eye(CLASSES)[labels[batch]]) / BATCH
            finish_layer("output", hidden, slope)
            slope = slope @ values["output.weight"].reshape(CLASSES, -1) * (1 - hidden**2)
            finish_layer("hidden", pixels[batch], slope)
            ddp.sync()
            weights -= LEARNING_RATE * slopes

    accuracy = (forward(pixels)[1].argmax(1) == labels)[TRAINING_DIGITS:].mean()
    print(f"Python rank {group.rank} of {group.size} on {group.backend}: accuracy {accuracy:.1%}")
    weights.tofile(output_folder / f"rank-{group.rank}.f32")
