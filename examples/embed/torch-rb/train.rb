# frozen_string_literal: true

# One rank of the classic convolutional network on the digits.
require "optparse"
require "ddpffi/torch"

DIGITS = 5000
TRAINING_DIGITS = 4000
CLASSES = 10
BATCH = 25
LEARNING_RATE = 0.05

# From 1x28x28 images to the logits of the classes.
class Network < Torch::NN::Module
  F = Torch::NN::F

  def initialize(dropout)
    super()
    @conv1 = Torch::NN::Conv2d.new(1, 32, 3)
    @conv2 = Torch::NN::Conv2d.new(32, 64, 3)
    @dropout1 = Torch::NN::Dropout.new(p: dropout ? 0.25 : 0.0)
    @hidden = Torch::NN::Linear.new(9216, 128)
    @dropout2 = Torch::NN::Dropout.new(p: dropout ? 0.5 : 0.0)
    @output = Torch::NN::Linear.new(128, CLASSES)
  end

  def forward(images)
    features = F.max_pool2d(F.relu(@conv2.call(F.relu(@conv1.call(images)))), 2)
    features = Torch.flatten(@dropout1.call(features), 1)
    @output.call(@dropout2.call(F.relu(@hidden.call(features))))
  end
end

# Each digit is a byte for its label, and then one for each pixel.
def read_digits(path)
  digits = File.binread(path).unpack("C*").each_slice(785).to_a
  unless digits.size == DIGITS && digits.all? { |digit| digit.size == 785 && digit[0] < CLASSES }
    abort "#{path}: truncated, or not a file of #{DIGITS} digits"
  end
  images = Torch.tensor(digits.flat_map { |digit| digit.drop(1) }, dtype: :float32)
  [images.view(-1, 1, 28, 28) / 255, Torch.tensor(digits.map(&:first))]
end

def train(model, group, images, labels, steps)
  optimizer = Torch::Optim::SGD.new(model.parameters, lr: LEARNING_RATE)
  batches = (0..).lazy.flat_map { |epoch| group.shard(TRAINING_DIGITS, epoch:).each_slice(BATCH).to_a }
  batches.take(steps).each do |indices|
    batch = Torch.tensor(indices)
    optimizer.zero_grad
    Torch::NN::F.cross_entropy(model.call(images[batch]), labels[batch]).backward
    optimizer.step
    # Ruby's collector does not see how large tensors are.
    GC.start(full_mark: false)
  end
end

def accuracy(network, images, labels)
  guesses = Torch.no_grad { network.eval.call(images[TRAINING_DIGITS..]).argmax(1) }
  100 * guesses.eq(labels[TRAINING_DIGITS..]).float.mean.item
end

options = { steps: 160, dropout: true }
parser = OptionParser.new("usage: train.rb DIGITS OUTPUT_FOLDER [options]")
parser.on("--steps COUNT", Integer, "how many batches each rank trains on (default: 160)")
parser.on("--[no-]dropout", "without it, the result is that of one process")
begin
  paths = parser.parse(ARGV, into: options)
  abort parser.help unless paths.size == 2 && options[:steps] >= 0
  images, labels = read_digits(paths[0])
  Ddpffi::ProcessGroup.from_env do |group|
    # Each rank has its own dropout, but starts from rank 0's weights.
    Torch.manual_seed(group.rank)
    network = Network.new(options[:dropout])
    Ddpffi::DistributedDataParallel.wrap(network, group) do |model|
      train(model, group, images, labels, options[:steps])
    end
    printf("torch.rb rank %d of %d: accuracy %.1f%%\n",
           group.rank, group.size, accuracy(network, images, labels))
    weights = network.parameters.map { |each| each.detach.flatten.to_a.pack("e*") }
    File.binwrite(File.join(paths[1], "rank-#{group.rank}.f32"), weights.join)
  end
rescue Ddpffi::Error, OptionParser::ParseError, SystemCallError => e
  abort e.message
end
