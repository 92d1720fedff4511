# frozen_string_literal: true

Gem::Specification.new do |spec|
  spec.name = "ddpffi-torch"
  spec.version = "0.1.0"
  spec.summary = "DistributedDataParallel for torch.rb, through ddpffi's C ABI"
  spec.authors = ["The ddpffi authors"]
  spec.files = Dir["{ext,lib}/**/*.{cpp,rb}"]
  spec.extensions = ["ext/ddpffi/extconf.rb"]
  spec.required_ruby_version = ">= 3.3"

  spec.add_dependency "fiddle", ">= 1.1"
  spec.add_dependency "rice", ">= 4.8"
  spec.add_dependency "torch-rb", ">= 0.24"
end
