sources += files(
  'dispatch.cpp',
  'group_backend.cpp',
  'lane.cpp',
)
