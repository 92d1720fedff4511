sources += files(
  'bell.cpp',
  'board.cpp',
  'engine.cpp',
  'moves.cpp',
  'peer_memory.cpp',
  'reductions.cpp',
  'shared_memory.cpp',
)
