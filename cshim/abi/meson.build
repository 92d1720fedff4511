sources += files(
  'boundary.cpp',
  'bytes.cpp',
  'cuda.cpp',
  'error.cpp',
  'handles.cpp',
  'store.cpp',
)
