sources += files(
  'torch_release.cpp',
)

cpp = meson.get_compiler('cpp')
torch_include = torch_dir / 'include'
if not fs.is_absolute(torch_dir) or not fs.exists(torch_dir / 'lib/libtorch_cpu.so')
  error('torch_dir must be an absolute path that holds lib/libtorch_cpu.so, but is', torch_dir)
endif

# Flags and not find_library(), which would write this machine's path into the library.
torch_link_args = ['-L' + torch_dir / 'lib', '-ltorch_cpu', '-lc10']
torch_compile_args = [
  '-isystem' + torch_include,
  '-isystem' + torch_include / 'torch/csrc/api/include',
  '-ffile-prefix-map=' + torch_dir + '=torch',
  '-DUSE_DISTRIBUTED',
  '-DUSE_C10D_GLOO',
]

torch = declare_dependency(compile_args: torch_compile_args, link_args: torch_link_args)
