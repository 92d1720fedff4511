# Each folder adds its files.
sources = files()

subdir('base')
subdir('compat')
subdir('store')
subdir('mesh')
subdir('shm')
subdir('group')
subdir('backend')
subdir('ddp')
subdir('abi')

includes = [include_directories('.', 'compat/include'), abi_include]
compile_args = [
  '-include',
  'abi/visibility.h',
  '-DDDPFFI_VERSION="@0@"'.format(meson.project_version()),
]

subdir('kernels')

version_script = custom_target(
  input: abi_header,
  output: 'exports.map',
  command: [list_exports, 'version-script', '@INPUT@', '@OUTPUT@'],
)

torch_rpath = get_option('torch_rpath')
if torch_rpath == ''
  torch_rpath = with_python ? '$ORIGIN/../torch/lib' : torch_dir / 'lib'
endif

libddpffi = shared_library(
  'ddpffi',
  sources,
  include_directories: includes,
  cpp_args: compile_args,
  gnu_symbol_visibility: 'inlineshidden',
  dependencies: [torch, dependency('threads'), dependency('dl')],
  link_whole: kernels,
  link_args: [
    '-Wl,--version-script=' + version_script.full_path(),
    # A function of the header that nothing defines is an error.
    '-Wl,--no-undefined-version',
    # The library's threads and torch's hooks into it outlive a dlclose().
    '-Wl,-z,nodelete',
  ],
  build_rpath: torch_rpath,
  install_rpath: torch_rpath,
  link_depends: version_script,
  soversion: soversion,
  install: not with_python,
)

if not with_python
  install_headers(abi_header)
  import('pkgconfig').generate(
    name: 'ddpffi',
    description: 'PyTorch\'s distributed layer behind a flat C ABI',
    libraries: ['-L${libdir}', '-lddpffi'],
    variables: {'torch_dir': torch_dir},
  )
endif
