sources += files(
  'error.cpp',
  'fd.cpp',
  'process.cpp',
  'waiting.cpp',
)
