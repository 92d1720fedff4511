# frozen_string_literal: true

# One rank of the classic convolutional network on the digits.
require "optparse"
require "ddpffi/torch"

DIGITS = 5000
TRAINING_DIGITS = 4000
CLASSES = 10
BATCH = 25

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

def train_epoch(model, optimizer, batches, images, labels)
  batches.each do |indices|
    batch = Torch.tensor(indices)
    optimizer.zero_grad
    Torch::NN::F.cross_entropy(model.call(images[batch]), labels[batch]).backward
    optimizer.step
    # Ruby's collector does not see how large tensors are.
    GC.start(full_mark: false)
  end
end

def train(model, group, images, labels, options)
  optimizer = Torch::Optim::Adadelta.new(model.parameters)
  scheduler = Torch::Optim::LRScheduler::StepLR.new(optimizer, step_size: 1, gamma: 0.7)
  sampler = DDPFFI::Sampler.new(TRAINING_DIGITS, rank: group.rank, size: group.size)
  path = options[:checkpoint]
  checkpoint = path && DDPFFI::Checkpoint.new(path, group, model:, optimizer:, scheduler:)
  ((checkpoint&.load&.fetch(:epoch) || 0)...options[:epochs]).each do |epoch|
    # Each rank has its own dropout, which a resumed run repeats.
    Torch.manual_seed((epoch * group.size) + group.rank)
    batches = sampler.indices(epoch:).each_slice(BATCH).first(options[:batches])
    train_epoch(model, optimizer, batches, images, labels)
    scheduler.step
    checkpoint&.save(epoch: epoch + 1)
  end
end

def accuracy(network, images, labels)
  guesses = Torch.no_grad { network.eval.call(images[TRAINING_DIGITS..]).argmax(1) }
  100 * guesses.eq(labels[TRAINING_DIGITS..]).float.mean.item
end

options = { epochs: 2, batches: TRAINING_DIGITS, dropout: true }
parser = OptionParser.new("usage: train.rb DIGITS OUTPUT_FOLDER [options]")
parser.on("--epochs COUNT", Integer, "default: 2")
parser.on("--batches COUNT", Integer, "end each epoch after so many")
parser.on("--checkpoint FILE", "save there after each epoch, and resume from it if it exists")
parser.on("--[no-]dropout", "without it, the result is that of one process")
begin
  paths = parser.parse(ARGV, into: options)
  abort parser.help unless paths.size == 2 && options.values_at(:epochs, :batches).min >= 0
  images, labels = read_digits(paths[0])
  DDPFFI::Group.from_env do |group|
    # All ranks start from rank 0's weights.
    Torch.manual_seed(group.rank)
    network = Network.new(options[:dropout])
    DDPFFI::DistributedDataParallel.wrap(network, group) do |model|
      train(model, group, images, labels, options)
    end
    printf("torch.rb rank %d of %d: accuracy %.1f%%\n",
           group.rank, group.size, accuracy(network, images, labels))
    weights = network.parameters.map { |each| each.detach.flatten.to_a.pack("e*") }
    File.binwrite(File.join(paths[1], "rank-#{group.rank}.f32"), weights.join)
  end
rescue DDPFFI::Error, OptionParser::ParseError, SystemCallError => e
  abort e.message
end
