sources += files(
  'dtype.cpp',
  'error.cpp',
  'fd.cpp',
  'process.cpp',
  'serial_queue.cpp',
  'waiting.cpp',
)
