# The tests build and run these.
settings = {
  'include_directories': includes,
  'cpp_args': ['-include', 'abi/visibility.h'],
  'override_options': unity,
  'build_by_default': false,
}
executable(
  'threaded_ranks',
  ['engine_scenarios.cpp', 'group_scenarios.cpp', 'one_mapping.cpp', 'threaded_ranks.cpp'],
  'training_scenarios.cpp',
  system_gloo.found() ? files('../../cshim/plugins/gloo/plugin.cpp') : [],
  link_args: '-Wl,--wrap=mmap64,--wrap=munmap,--wrap=sched_getaffinity,--wrap=pthread_mutex_clocklock',
  dependencies: [threads_and_dl, system_gloo],
  link_whole: core_parts,
  kwargs: settings,
)
executable(
  'gpu_ranks',
  ['cuda_stand_in.cpp', 'gpu_call_scenarios.cpp', 'gpu_order_scenarios.cpp', 'gpu_ranks.cpp'],
  ['gpu_training_scenarios.cpp', 'gpu_work_scenarios.cpp'],
  dependencies: threads_and_dl,
  link_whole: core_parts,
  kwargs: settings,
)
if with_torch
  shared_module(
    'stock_calls',
    ['c10d_calls.cpp', '../../cshim/plugins/torch/cuda/c10d_calls.cpp'],
    dependencies: torch,
    kwargs: settings,
  )
endif
