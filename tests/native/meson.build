# The tests build and run these.
settings = {
  'include_directories': includes,
  'dependencies': [torch, dependency('threads'), dependency('dl')],
  'override_options': ['unity=on', 'unity_size=100'],
  'build_by_default': false,
}
executable(
  'threaded_ranks',
  ['engine_scenarios.cpp', 'group_scenarios.cpp', 'one_mapping.cpp', 'threaded_ranks.cpp'],
  'training_scenarios.cpp',
  link_args: '-Wl,--wrap=mmap64,--wrap=munmap,--wrap=sched_getaffinity,--wrap=pthread_mutex_clocklock',
  link_whole: parts,
  kwargs: settings,
)
executable(
  'gpu_ranks',
  ['cuda_stand_in.cpp', 'gpu_call_scenarios.cpp', 'gpu_ranks.cpp', 'gpu_training_scenarios.cpp'],
  link_whole: parts_but_cuda,
  kwargs: settings,
)
if with_torch
  shared_module(
    'stock_calls',
    ['stock_calls.cpp', '../../cshim/torch/stock_calls.cpp'],
    kwargs: settings,
  )
endif
