sources += files(
  'autograd.cpp',
  'bucket.cpp',
  'comm_hook.cpp',
  'model.cpp',
  'overlap.cpp',
  'reducer.cpp',
)
