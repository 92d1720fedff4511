# Python files need no listing here: the whole folder is installed.
package_dir = python.get_install_dir() / 'ddpffi'
extension_sources = ['_ffi/_calls.c', '_ffi/_tensors.c', '_ffi/_work.c']
install_subdir(
  meson.current_source_dir(),
  install_dir: python.get_install_dir(),
  exclude_files: ['meson.build', '_ffi/_glue.c', '_ffi/_glue.h'] + extension_sources,
)

# The module links to a stand-in with the library's SONAME, so it needs no torch to build. At run
# time it binds to whichever libddpffi _ffi/native.py has opened.
link_stub = shared_library(
  'link_stub',
  custom_target(
    input: abi_header,
    output: 'link_stub.c',
    command: [list_exports, 'link-stub', '@INPUT@', '@OUTPUT@'],
  ),
  link_args: '-Wl,-soname,libddpffi.so.' + soversion,
)

python.extension_module(
  '_cffi',
  custom_target(
    input: [abi_header, '_ffi/_glue.c'],
    output: '_cffi.c',
    command: [python, files('../tools/generate_cffi.py'), '@INPUT@', '@OUTPUT@'],
  ),
  extension_sources,
  include_directories: [abi_include, '_ffi'],
  link_args: fs.relative_to(link_stub.full_path(), meson.project_build_root()),
  link_depends: link_stub,
  limited_api: '3.10',
  subdir: 'ddpffi',
  install: true,
)

# What _build/library.py needs to build the library for another torch.
source_dir = package_dir / '_source'
install_data('../VERSION', '../meson.build', '../meson.options', install_dir: source_dir)
install_data('_build/torch_install.py', install_dir: source_dir / 'ddpffi/_build')
install_subdir('../cshim', install_dir: source_dir)

if with_library
  custom_target(
    input: libddpffi,
    output: 'libddpffi.so.' + soversion,
    command: ['cp', '@INPUT@', '@OUTPUT@'],
    install: true,
    install_dir: package_dir,
    install_tag: 'python-runtime',
  )
  # A wheel cannot hold a symbolic link, so -lddpffi finds a linker script.
  foreach name, line : {
    'libddpffi.so': 'INPUT(libddpffi.so.@0@)'.format(soversion),
    'libddpffi.stamp': library_tag,
  }
    configure_file(
      output: name,
      command: ['echo', line],
      capture: true,
      install_dir: package_dir,
      install_tag: 'python-runtime',
    )
  endforeach
endif
