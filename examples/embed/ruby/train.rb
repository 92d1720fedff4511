# frozen_string_literal: true

# One rank of softmax regression on the digits.
require "ddpffi"

PIXELS = 784
CLASSES = 10
DIGITS = 5000
TRAINING_DIGITS = 4000
STEPS = 80
BATCH = 25
LEARNING_RATE = 0.25
ROW = PIXELS + 1 # A class's weights, and then its bias.

def read_digits(path)
  data = File.binread(path)
  digits = (0...data.size).step(ROW).map { |start| data.byteslice(start, ROW) }
  return digits if data.size == DIGITS * ROW && digits.all? { |digit| digit.ord < CLASSES }

  abort "#{path}: truncated, or not a file of #{DIGITS} digits"
end

# The label, and the inputs that are not zero, each with its place in a row.
def decode(digit)
  label, *pixels = digit.bytes
  inputs = [*pixels, 255].each_with_index.filter_map { |pixel, p| [pixel / 255.0, p] if pixel != 0 }
  [label, inputs]
end

def predict(weights, inputs)
  scores = Array.new(CLASSES) { |c| inputs.sum { |input, p| weights[c * ROW + p] * input } }
  powers = scores.map { |score| Math.exp(score - scores.max) }
  powers.map { |power| power / powers.sum }
end

def gradient_of(weights, digits)
  digits.each_with_object(Array.new(weights.size, 0.0)) do |digit, gradient|
    label, inputs = decode(digit)
    residuals = predict(weights, inputs)
    residuals[label] -= 1
    residuals.each_with_index do |residual, c|
      inputs.each { |input, p| gradient[c * ROW + p] += residual * input / BATCH }
    end
  end
end

def train(group, digits, output_folder)
  rank = group.rank
  start = DDPFFI::Tensor.from(Array.new(CLASSES * ROW) { |i| (i + rank) % 7 / 1024.0 })
  weights = group.broadcast(start).to_a
  STEPS.times do |step|
    first = (step * group.size + rank) * BATCH % TRAINING_DIGITS
    gradient = DDPFFI::Tensor.from(gradient_of(weights, digits[first, BATCH]))
    mean = group.all_reduce(gradient, :avg).to_a
    # Rounded to single precision, to stay level with ranks in other languages.
    weights = weights.zip(mean).map { |w, g| w - LEARNING_RATE * g }.pack("e*").unpack("e*")
  end

  correct = digits.drop(TRAINING_DIGITS).count do |digit|
    label, inputs = decode(digit)
    predict(weights, inputs).each_with_index.max.last == label
  end
  printf("Ruby rank %d of %d on %s: accuracy %.1f%%\n",
         rank, group.size, group.backend, 100.0 * correct / (DIGITS - TRAINING_DIGITS))
  File.binwrite(File.join(output_folder, "rank-#{rank}.f32"), weights.pack("e*"))
end

abort "usage: #{$PROGRAM_NAME} DIGITS OUTPUT_FOLDER [BACKEND]" unless ARGV.size.between?(2, 3)
begin
  digits = read_digits(ARGV[0])
  DDPFFI::Group.from_env(backend: ARGV.fetch(2, "auto")) { |group| train(group, digits, ARGV[1]) }
rescue DDPFFI::Error, SystemCallError => e
  abort e.message
end
