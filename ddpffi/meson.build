# Python files need no listing here: the whole folder is installed.
package_dir = python.get_install_dir() / 'ddpffi'
extension_sources = ['_core/_calls.c', '_core/_store.c', '_core/_tensors.c', '_core/_work.c']
install_subdir(
  meson.current_source_dir(),
  install_dir: python.get_install_dir(),
  exclude_files: ['meson.build', '_core/_glue.c', '_core/_glue.h'] + extension_sources,
)

python.extension_module(
  '_cffi',
  custom_target(
    input: [abi_header, '_core/_glue.c'],
    output: '_cffi.c',
    command: [python, files('../tools/generate_cffi.py'), '@INPUT@', '@OUTPUT@'],
  ),
  extension_sources,
  include_directories: [abi_include, '_core'],
  # link_with would write a build folder into the module. _core/native.py opens the library.
  link_args: fs.relative_to(libddpffi.full_path(), meson.project_build_root()),
  link_depends: [libddpffi, gloo_plugin],
  limited_api: '3.10',
  subdir: 'ddpffi',
  install: true,
)

# What _build/library.py needs to build the plug-in for another torch.
source_dir = package_dir / '_source'
install_data('../VERSION', '../meson.build', '../meson.options', install_dir: source_dir)
install_data('_build/torch_install.py', install_dir: source_dir / 'ddpffi/_build')
install_subdir('../cshim', install_dir: source_dir)

built_files = {
  'build-id': build_id,
  'libddpffi-core.so': core,
  'libddpffi.so.' + soversion: libddpffi,
}
# A wheel cannot hold a symbolic link, so -lddpffi finds a linker script.
one_line_files = {'libddpffi.so': 'INPUT(libddpffi.so.@0@)'.format(soversion)}
if system_gloo.found()
  built_files += {'libddpffi-gloo.so': gloo_plugin}
endif
if with_torch
  built_files += {'libddpffi-torch.so': torch_plugin}
  one_line_files += {'libddpffi-torch.tag': plugin_tag}
endif
in_package = {'install': true, 'install_dir': package_dir, 'install_tag': 'python-runtime'}
foreach name, target : built_files
  custom_target(input: target, output: name, command: ['cp', '@INPUT@', '@OUTPUT@'], kwargs: in_package)
endforeach
foreach name, line : one_line_files
  configure_file(output: name, command: ['echo', line], capture: true, kwargs: in_package)
endforeach
