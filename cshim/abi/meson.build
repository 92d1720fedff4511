sources += files(
  'boundary.cpp',
  'bytes.cpp',
  'collectives.cpp',
  'cuda.cpp',
  'ddp.cpp',
  'error.cpp',
  'group.cpp',
  'handles.cpp',
  'library.cpp',
  'store.cpp',
  'tensor.cpp',
  'work.cpp',
)
