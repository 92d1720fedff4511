// One rank of softmax regression on the digits.
"use strict";
const fs = require("node:fs");
const path = require("node:path");
const { Group } = require("./ddpffi");

const PIXELS = 784;
const CLASSES = 10;
const DIGITS = 5000;
const TRAINING_DIGITS = 4000;
const STEPS = 80;
const BATCH = 25;
const LEARNING_RATE = 0.25;
const ROW = PIXELS + 1; // A class's weights, and then its bias.

function readDigits(file) {
  const data = fs.readFileSync(file);
  const digits = Array.from({ length: DIGITS }, (_, i) => data.subarray(i * ROW, (i + 1) * ROW));
  if (data.length !== DIGITS * ROW || digits.some((digit) => digit[0] >= CLASSES)) {
    throw new Error(`${file}: truncated, or not a file of ${DIGITS} digits`);
  }
  const inputsOf = (digit) => Float64Array.from({ length: ROW }, (_, p) => (digit[p + 1] ?? 255) / 255);
  return digits.map((digit) => ({ label: digit[0], inputs: inputsOf(digit) }));
}

function predict(weights, inputs) {
  const scores = Array.from({ length: CLASSES }, (_, c) =>
    inputs.reduce((sum, input, p) => sum + weights[c * ROW + p] * input, 0));
  const powers = scores.map((score) => Math.exp(score - Math.max(...scores)));
  const total = powers.reduce((sum, power) => sum + power);
  return powers.map((power) => power / total);
}

function gradientOf(weights, digits) {
  const gradient = new Float64Array(weights.length);
  for (const { label, inputs } of digits) {
    const residuals = predict(weights, inputs);
    residuals[label] -= 1;
    residuals.forEach((residual, c) =>
      inputs.forEach((input, p) => (gradient[c * ROW + p] += (residual * input) / BATCH)));
  }
  return gradient;
}

async function train(group, digits, outputFolder) {
  const { rank, size } = group;
  const own = Array.from({ length: CLASSES * ROW }, (_, i) => ((i + rank) % 7) / 1024);
  let weights = await group.broadcast(own, 0);
  for (let step = 0; step < STEPS; step++) {
    const first = ((step * size + rank) * BATCH) % TRAINING_DIGITS;
    const gradient = await group.allReduce(gradientOf(weights, digits.slice(first, first + BATCH)), "avg");
    weights = weights.map((weight, i) => weight - LEARNING_RATE * gradient[i]);
  }

  const correct = digits.slice(TRAINING_DIGITS).filter(({ label, inputs }) => {
    const chances = predict(weights, inputs);
    return chances.indexOf(Math.max(...chances)) === label;
  });
  const accuracy = (100 * correct.length) / (DIGITS - TRAINING_DIGITS);
  console.log(`Node rank ${rank} of ${size} on ${group.backend}: accuracy ${accuracy.toFixed(1)}%`);
  fs.writeFileSync(path.join(outputFolder, `rank-${rank}.f32`), weights);
}

async function main(file, outputFolder, backend) {
  if (!outputFolder) throw new Error("usage: node train.js DIGITS OUTPUT_FOLDER [BACKEND]");
  const digits = readDigits(file);
  const group = await Group.fromEnv({ backend });
  try {
    await train(group, digits, outputFolder);
  } finally {
    await group.close();
  }
}

main(...process.argv.slice(2)).catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
