# frozen_string_literal: true

require "mkmf-rice"

headers, libraries = dir_config("torch")
abort "pass --with-torch-dir=<the libtorch that torch.rb was built with>" unless headers && libraries

$CXXFLAGS += " -std=c++20"
$LDFLAGS += " -Wl,-rpath,#{libraries.quote}"
$libs += " -ltorch_cpu -lc10"
create_makefile("ddpffi/tensor_address")
