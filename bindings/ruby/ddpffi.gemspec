# frozen_string_literal: true

Gem::Specification.new do |spec|
  spec.name = "ddpffi"
  spec.version = "0.2.0"
  spec.summary = "Collectives, data-parallel training and elastic jobs, through ddpffi's C ABI"
  spec.authors = ["The ddpffi authors"]
  spec.files = Dir.glob(["README.md", "lib/**/*.rb"], base: __dir__)
  spec.required_ruby_version = ">= 3.1"

  spec.add_dependency "ffi", "~> 1.15"
end
