# The tests build and run these.
settings = {
  'include_directories': includes,
  'link_whole': parts,
  'dependencies': [torch, dependency('threads'), dependency('dl')],
  'build_by_default': false,
}
executable(
  'threaded_ranks',
  ['engine_scenarios.cpp', 'group_scenarios.cpp', 'one_mapping.cpp', 'threaded_ranks.cpp'],
  'training_scenarios.cpp',
  link_args: '-Wl,--wrap=mmap64,--wrap=munmap,--wrap=sched_getaffinity,--wrap=pthread_mutex_clocklock',
  override_options: ['unity=on'],
  kwargs: settings,
)
if with_torch
  executable(
    'gpu_logic',
    'gpu_logic.cpp',
    with_cuda ? [] : files('../../cshim/torch/gpu_collectives.cpp'),
    build_rpath: torch_dir / 'lib',
    kwargs: settings,
  )
endif
