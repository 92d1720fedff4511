# frozen_string_literal: true

# One rank of run.py, in Ruby.
require "benchmark"
require "ddpffi"

DDPFFI::Group.from_env do |group|
  values = DDPFFI::Tensor.zeros(256)
  100.times { puts Benchmark.realtime { 2000.times { group.all_reduce(values) } } / 2000 }
end
