sources += files(
  'bell.cpp',
  'board.cpp',
  'engine.cpp',
  'shared_memory.cpp',
)
