//! A network of two layers with its own backward pass, trained under a reducer.

use ddpffi::{Group, Key, Reducer, Result};

use crate::{softmax, Digit, BATCH, CLASSES, PIXELS, STEPS, TRAINING_DIGITS};

const HIDDEN: usize = 32;
const LEARNING_RATE: f32 = 0.5;

/// The weight has a row for each output.
#[derive(Clone, Copy)]
struct Layer {
    weight: Key<f32>,
    bias: Key<f32>,
}

pub struct Network {
    reducer: Reducer,
    hidden: Layer,
    output: Layer,
}

impl Network {
    fn new(rank: usize) -> Result<Self> {
        let mut reducer = Reducer::new(Default::default());
        let mut start = (0..).map(|i: usize| (((i * i + rank) % 1009) as f32 - 504.0) / 4096.0);
        let mut add = |name, count| {
            reducer.add_parameter(name, start.by_ref().take(count).collect(), &[count])
        };
        let hidden = Layer {
            weight: add("hidden.weight", HIDDEN * PIXELS)?,
            bias: add("hidden.bias", HIDDEN)?,
        };
        let output = Layer {
            weight: add("output.weight", CLASSES * HIDDEN)?,
            bias: add("output.bias", CLASSES)?,
        };
        Ok(Self {
            reducer,
            hidden,
            output,
        })
    }

    fn parameters(&self) -> [Key<f32>; 4] {
        [
            self.hidden.weight,
            self.hidden.bias,
            self.output.weight,
            self.output.bias,
        ]
    }

    fn apply(&self, layer: Layer, input: &[f32]) -> Vec<f32> {
        let rows = self.reducer[layer.weight].chunks(input.len());
        let dot = |row: &[f32]| row.iter().zip(input).map(|(w, x)| w * x).sum::<f32>();
        rows.zip(&self.reducer[layer.bias])
            .map(|(row, bias)| dot(row) + bias)
            .collect()
    }

    /// The hidden layer's values, and each class's probability.
    pub fn forward(&self, digit: &Digit) -> (Vec<f32>, Vec<f32>) {
        let sums = self.apply(self.hidden, &digit.inputs[..PIXELS]);
        let hidden: Vec<f32> = sums.into_iter().map(f32::tanh).collect();
        let probabilities = softmax(&self.apply(self.output, &hidden));
        (hidden, probabilities)
    }

    /// Adds one digit's share to a layer's gradients.
    fn add_gradient(&mut self, layer: Layer, input: &[f32], slope: &[f32]) {
        for (row, factor) in self
            .reducer
            .gradient(layer.weight)
            .chunks_mut(input.len())
            .zip(slope)
        {
            for (sum, x) in row.iter_mut().zip(input) {
                *sum += factor * x;
            }
        }
        for (sum, factor) in self.reducer.gradient(layer.bias).iter_mut().zip(slope) {
            *sum += factor;
        }
    }

    fn mark_ready(&mut self, layer: Layer) -> Result<()> {
        self.reducer.mark_ready(layer.bias)?;
        self.reducer.mark_ready(layer.weight)
    }

    /// Marks each layer's gradients as soon as it has finished them.
    fn backward(&mut self, digits: &[Digit]) -> Result<()> {
        let mut hidden_slopes = Vec::new();
        for digit in digits {
            let (hidden, mut slope) = self.forward(digit);
            slope[digit.label] -= 1.0;
            slope.iter_mut().for_each(|each| *each /= BATCH as f32);
            let hidden_slope = |(h, x): (usize, &f32)| {
                let column = self.reducer[self.output.weight][h..].iter().step_by(HIDDEN);
                column.zip(&slope).map(|(w, s)| w * s).sum::<f32>() * (1.0 - x * x)
            };
            hidden_slopes.push(Vec::from_iter(hidden.iter().enumerate().map(hidden_slope)));
            self.add_gradient(self.output, &hidden, &slope);
        }
        self.mark_ready(self.output)?;
        for (digit, slope) in digits.iter().zip(hidden_slopes) {
            self.add_gradient(self.hidden, &digit.inputs[..PIXELS], &slope);
        }
        self.mark_ready(self.hidden)
    }
}

/// Returns the trained model, and its parameters end to end.
pub fn train(group: &Group, digits: &[Digit]) -> Result<(Network, Vec<f32>)> {
    let mut model = Network::new(group.rank())?;
    model.reducer.attach(group)?;
    for step in 0..STEPS {
        let first = (step * group.size() + group.rank()) * BATCH % TRAINING_DIGITS;
        model.backward(&digits[first..][..BATCH])?;
        model.reducer.sync()?;
        for key in model.parameters() {
            let (values, gradient) = model.reducer.value_and_gradient(key);
            for (value, slope) in values.iter_mut().zip(gradient) {
                *value -= LEARNING_RATE * std::mem::take(slope);
            }
        }
    }
    let weights = model.parameters().map(|key| &model.reducer[key]).concat();
    Ok((model, weights))
}
