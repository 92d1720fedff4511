//! One rank of softmax regression on the digits, or of a network.

mod network;

use std::{env, error::Error, fs, process::ExitCode};

const PIXELS: usize = 784;
const CLASSES: usize = 10;
const DIGITS: usize = 5000;
const TRAINING_DIGITS: usize = 4000;
const STEPS: usize = 80;
const BATCH: usize = 25;
const LEARNING_RATE: f32 = 0.25;
/// A class's weights, and then its bias.
const ROW: usize = PIXELS + 1;

pub struct Digit {
    label: usize,
    inputs: Vec<f32>,
}

fn read_digits(path: &str) -> Result<Vec<Digit>, String> {
    let data = fs::read(path).map_err(|error| format!("{path}: {error}"))?;
    if data.len() != DIGITS * ROW || data.chunks(ROW).any(|d| usize::from(d[0]) >= CLASSES) {
        return Err(format!(
            "{path}: truncated, or not a file of {DIGITS} digits"
        ));
    }
    let scale = |&pixel: &u8| f32::from(pixel) / 255.0;
    let decode = |bytes: &[u8]| Digit {
        label: bytes[0].into(),
        inputs: bytes[1..].iter().map(scale).chain([1.0]).collect(),
    };
    Ok(data.chunks(ROW).map(decode).collect())
}

/// Each class's probability.
fn predict(weights: &[f32], digit: &Digit) -> Vec<f32> {
    let score = |row: &[f32]| row.iter().zip(&digit.inputs).map(|(w, x)| w * x).sum();
    softmax(&Vec::from_iter(weights.chunks(ROW).map(score)))
}

fn softmax(scores: &[f32]) -> Vec<f32> {
    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
    let powers = scores.iter().map(|score| (score - highest).exp());
    let total: f32 = powers.clone().sum();
    powers.map(|power| power / total).collect()
}

fn gradient_of(weights: &[f32], digits: &[Digit]) -> Vec<f32> {
    let mut gradient = vec![0.0; weights.len()];
    for digit in digits {
        let mut residuals = predict(weights, digit);
        residuals[digit.label] -= 1.0;
        for (row, residual) in gradient.chunks_mut(ROW).zip(residuals) {
            for (slope, input) in row.iter_mut().zip(&digit.inputs) {
                *slope += residual * input / BATCH as f32;
            }
        }
    }
    gradient
}

fn regress(group: &ddpffi::Group, digits: &[Digit]) -> ddpffi::Result<Vec<f32>> {
    let (rank, size) = (group.rank(), group.size());
    let start = |i| ((i + rank) % 7) as f32 / 1024.0;
    let mut weights: Vec<f32> = (0..CLASSES * ROW).map(start).collect();
    group.broadcast(&mut weights, 0)?;
    for step in 0..STEPS {
        let first = (step * size + rank) * BATCH % TRAINING_DIGITS;
        let mut gradient = gradient_of(&weights, &digits[first..][..BATCH]);
        group.all_reduce(&mut gradient, ddpffi::Op::Avg)?;
        for (weight, slope) in weights.iter_mut().zip(gradient) {
            *weight -= LEARNING_RATE * slope;
        }
    }
    Ok(weights)
}

fn train(
    as_network: bool,
    path: &str,
    output_folder: &str,
    backend: &str,
) -> Result<(), Box<dyn Error>> {
    let digits = read_digits(path)?;
    let options = ddpffi::GroupOptions {
        backend: Some(backend.into()),
        ..Default::default()
    };
    let group = ddpffi::Group::from_env(&options)?;
    let (rank, size, backend) = (group.rank(), group.size(), group.backend()?);
    let (network, weights) = if as_network {
        network::train(&group, &digits).map(|(model, weights)| (Some(model), weights))?
    } else {
        (None, regress(&group, &digits)?)
    };

    let is_correct = |digit: &&Digit| {
        let probabilities = match &network {
            Some(model) => model.forward(digit).1,
            None => predict(&weights, digit),
        };
        let of_label = probabilities[digit.label];
        probabilities.iter().all(|&other| other <= of_label)
    };
    let correct = digits[TRAINING_DIGITS..].iter().filter(is_correct).count();
    let accuracy = 100.0 * correct as f64 / (DIGITS - TRAINING_DIGITS) as f64;
    println!("Rust rank {rank} of {size} on {backend}: accuracy {accuracy:.1}%");
    let output = format!("{output_folder}/rank-{rank}.f32");
    let bytes: Vec<u8> = weights.iter().flat_map(|w| w.to_le_bytes()).collect();
    Ok(fs::write(&output, bytes).map_err(|error| format!("{output}: {error}"))?)
}

fn main() -> ExitCode {
    let mut arguments = env::args().skip(1).peekable();
    let as_network = arguments.next_if_eq("--network").is_some();
    let result = match &arguments.collect::<Vec<_>>()[..] {
        [digits, output_folder] => train(as_network, digits, output_folder, "auto"),
        [digits, output_folder, backend] => train(as_network, digits, output_folder, backend),
        _ => Err("usage: train-rust [--network] DIGITS OUTPUT_FOLDER [BACKEND]".into()),
    };
    if let Err(error) = result {
        eprintln!("{error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
