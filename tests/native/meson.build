# The tests build and run these.
executable(
  'gpu_logic',
  'gpu_logic.cpp',
  with_cuda ? [] : files('../../cshim/torch/gpu_collectives.cpp'),
  include_directories: includes,
  link_whole: parts,
  dependencies: [torch, dependency('threads'), dependency('dl')],
  build_rpath: torch_dir / 'lib',
  build_by_default: false,
)
