sources += files(
  'connect.cpp',
  'health.cpp',
  'link.cpp',
  'mesh.cpp',
  'network.cpp',
  'store_meeting.cpp',
  'transport.cpp',
  'watch.cpp',
)
