sources += files(
  'aten.cpp',
  'collectives.cpp',
  'formation.cpp',
  'gloo.cpp',
  'gloo_threads.cpp',
  'gloo_transport.cpp',
  'gpu.cpp',
  'group.cpp',
  'layout.cpp',
  'mailbox.cpp',
  'request.cpp',
  'sparse.cpp',
  'stock.cpp',
  'tensor.cpp',
  'work.cpp',
)

gpu_collectives = files('gpu_collectives.cpp')
sources += with_cuda ? gpu_collectives + files('gpu_cuda.cpp') : files('gpu_absent.cpp')
