# ddpffi/_build/package_files.py fills in the same templates for a pip install.
cmake_dir = get_option('prefix') / get_option('libdir') / 'cmake/ddpffi'
foreach name : ['ddpffi-config.cmake', 'ddpffi-config-version.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    configuration: {
      'includedir': fs.relative_to(get_option('prefix') / get_option('includedir'), cmake_dir),
      'libdir': '../..',
      'torch_dir': torch_dir,
      'version': meson.project_version(),
    },
    install_dir: get_option('libdir') / 'cmake/ddpffi',
  )
endforeach
