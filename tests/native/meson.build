# test_cuda.py builds and runs it.
executable(
  'gpu_logic',
  'gpu_logic.cpp',
  with_cuda ? [] : gpu_collectives,
  objects: libddpffi.extract_all_objects(recursive: true),
  include_directories: includes,
  link_with: kernels,
  dependencies: [torch, dependency('threads'), dependency('dl')],
  build_rpath: torch_dir / 'lib',
  build_by_default: false,
)
