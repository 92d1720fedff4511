//! A network of two layers with its own backward pass, trained under a reducer.

use crate::ddpffi::{Group, Reducer, Result};
use crate::{softmax, Digit, BATCH, CLASSES, PIXELS, STEPS, TRAINING_DIGITS};

const HIDDEN: usize = 32;
const LEARNING_RATE: f32 = 0.5;
/// A weight has a row for each output, and its bias comes after it.
const PARAMETERS: [(&str, usize); 4] = [
    ("hidden.weight", HIDDEN * PIXELS),
    ("hidden.bias", HIDDEN),
    ("output.weight", CLASSES * HIDDEN),
    ("output.bias", CLASSES),
];
const HIDDEN_LAYER: usize = 0;
const OUTPUT_LAYER: usize = 2;

fn apply(model: &Reducer, layer: usize, input: &[f32]) -> Vec<f32> {
    let rows = model.value(layer).chunks(input.len());
    let dot = |row: &[f32]| row.iter().zip(input).map(|(w, x)| w * x).sum::<f32>();
    rows.zip(model.value(layer + 1))
        .map(|(row, bias)| dot(row) + bias)
        .collect()
}

/// The hidden layer's values, and each class's probability.
pub fn forward(model: &Reducer, digit: &Digit) -> (Vec<f32>, Vec<f32>) {
    let sums = apply(model, HIDDEN_LAYER, &digit.inputs[..PIXELS]);
    let hidden: Vec<f32> = sums.into_iter().map(f32::tanh).collect();
    let probabilities = softmax(&apply(model, OUTPUT_LAYER, &hidden));
    (hidden, probabilities)
}

/// Adds one digit's share to a layer's gradients.
fn add_gradient(model: &mut Reducer, layer: usize, input: &[f32], slope: &[f32]) {
    for (row, factor) in model.parts(layer).1.chunks_mut(input.len()).zip(slope) {
        for (sum, x) in row.iter_mut().zip(input) {
            *sum += factor * x;
        }
    }
    for (sum, factor) in model.parts(layer + 1).1.iter_mut().zip(slope) {
        *sum += factor;
    }
}

/// Marks each layer's gradients as soon as it has finished them.
fn backward(model: &mut Reducer, digits: &[Digit]) -> Result<()> {
    let mut hidden_slopes = Vec::new();
    for digit in digits {
        let (hidden, mut slope) = forward(model, digit);
        slope[digit.label] -= 1.0;
        slope.iter_mut().for_each(|each| *each /= BATCH as f32);
        let hidden_slope = |(h, x): (usize, &f32)| {
            let column = model.value(OUTPUT_LAYER)[h..].iter().step_by(HIDDEN);
            column.zip(&slope).map(|(w, s)| w * s).sum::<f32>() * (1.0 - x * x)
        };
        hidden_slopes.push(Vec::from_iter(hidden.iter().enumerate().map(hidden_slope)));
        add_gradient(model, OUTPUT_LAYER, &hidden, &slope);
    }
    model.mark_ready(&[OUTPUT_LAYER + 1, OUTPUT_LAYER])?;
    for (digit, slope) in digits.iter().zip(hidden_slopes) {
        add_gradient(model, HIDDEN_LAYER, &digit.inputs[..PIXELS], &slope);
    }
    model.mark_ready(&[HIDDEN_LAYER + 1, HIDDEN_LAYER])
}

/// Returns the trained model, and its parameters end to end.
pub fn train(group: &Group, digits: &[Digit]) -> Result<(Reducer, Vec<f32>)> {
    let (rank, size) = (group.rank()?, group.size()?);
    let mut start = (0..).map(|i: usize| (((i * i + rank) % 1009) as f32 - 504.0) / 4096.0);
    let parameters = PARAMETERS.map(|(name, count)| (name, start.by_ref().take(count).collect()));
    let mut model = Reducer::new(group, parameters.into())?;
    for step in 0..STEPS {
        let first = (step * size + rank) * BATCH % TRAINING_DIGITS;
        backward(&mut model, &digits[first..][..BATCH])?;
        model.sync()?;
        for index in 0..PARAMETERS.len() {
            let (values, gradient) = model.parts(index);
            for (value, slope) in values.iter_mut().zip(gradient) {
                *value -= LEARNING_RATE * std::mem::take(slope);
            }
        }
    }
    let weights = Vec::from_iter((0..PARAMETERS.len()).flat_map(|i| model.value(i).to_vec()));
    Ok((model, weights))
}
