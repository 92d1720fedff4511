"""Softmax regression on the digits, with the standard library alone, for the programs beside it."""

import math
import sys
from array import array
from collections.abc import Callable
from pathlib import Path

PIXELS, CLASSES = 784, 10
DIGITS, TRAINING_DIGITS = 5000, 4000
STEPS, BATCH, LEARNING_RATE = 80, 25, 0.25
ROW = PIXELS + 1  # A class's weights, and then its bias.


def read_arguments() -> tuple[list[bytes], Path, str]:
    """Return the digits, the output folder and the backend that the command line names."""
    if len(sys.argv) not in (3, 4):
        sys.exit(f"usage: {sys.argv[0]} DIGITS OUTPUT_FOLDER [BACKEND]")
    path, output_folder, backend = [*sys.argv, "auto"][1:4]
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        sys.exit(str(error))
    if len(data) != DIGITS * ROW or max(data[::ROW]) >= CLASSES:
        sys.exit(f"{path}: truncated, or not a file of {DIGITS} digits")
    return [data[i : i + ROW] for i in range(0, len(data), ROW)], Path(output_folder), backend


def _inputs(digit: bytes) -> list[tuple[int, float]]:
    return [(p, pixel / 255) for p, pixel in enumerate(digit[1:] + b"\xff") if pixel]


def _predict(weights: "array[float]", inputs: list[tuple[int, float]]) -> list[float]:
    scores = [sum(weights[c * ROW + p] * x for p, x in inputs) for c in range(CLASSES)]
    powers = [math.exp(score - max(scores)) for score in scores]
    return [power / sum(powers) for power in powers]


def train(
    digits: list[bytes],
    rank: int,
    size: int,
    broadcast: Callable[["array[float]"], object],
    average: Callable[["array[float]"], object],
) -> "array[float]":
    """Return the trained weights. The two collectives work in place."""
    weights = array("f", ((i + rank) % 7 / 1024 for i in range(CLASSES * ROW)))
    broadcast(weights)
    for step in range(STEPS):
        first = (step * size + rank) * BATCH % TRAINING_DIGITS
        gradient = array("f", [0]) * len(weights)
        for digit in digits[first : first + BATCH]:
            inputs = _inputs(digit)
            for c, probability in enumerate(_predict(weights, inputs)):
                residual = (probability - (c == digit[0])) / BATCH
                for p, x in inputs:
                    gradient[c * ROW + p] += residual * x
        average(gradient)
        for i, slope in enumerate(gradient):
            weights[i] -= LEARNING_RATE * slope
    return weights


def report(who: str, digits: list[bytes], weights: "array[float]", output: Path) -> None:
    """Print the accuracy on the test digits, and save the weights."""
    correct = 0
    for digit in digits[TRAINING_DIGITS:]:
        probabilities = _predict(weights, _inputs(digit))
        correct += probabilities[digit[0]] == max(probabilities)
    print(f"{who}: accuracy {correct / (DIGITS - TRAINING_DIGITS):.1%}")
    output.write_bytes(weights.tobytes())
