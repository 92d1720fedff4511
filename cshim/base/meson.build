sources += files(
  'dtype.cpp',
  'error.cpp',
  'fd.cpp',
  'process.cpp',
  'serial_queue.cpp',
  'socket_address.cpp',
  'waiting.cpp',
)
