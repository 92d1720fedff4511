project(
  'ddpffi',
  'cpp',
  version: files('VERSION'),
  meson_version: '>=1.4',
  default_options: [
    'b_ndebug=true', # As libtorch itself is built.
    'buildtype=plain',
    'cpp_std=c++20',
    'optimization=2',
    'warning_level=2',
  ],
)

if host_machine.system() != 'linux'
  error('ddpffi runs on Linux only')
endif

fs = import('fs')
with_python = get_option('python')
python = import('python').find_installation(pure: false)

# The Python package builds the plug-in alone, against the core that pip has built.
with_core = get_option('core') == ''

torch_dir = get_option('torch_dir')
if get_option('torch').disabled()
  torch_dir = ''
elif torch_dir == ''
  find_torch = 'import importlib.util as u; s = u.find_spec("torch"); print(s and s.origin or "")'
  torch_init = run_command(python, '-c', find_torch, check: true).stdout().strip()
  if torch_init != ''
    torch_dir = fs.parent(torch_init)
  elif not with_python
    error('no torch found: pass -Dtorch_dir=<the folder that holds include/ and lib/>, or -Dtorch=disabled')
  endif
endif
with_torch = torch_dir != ''

system_gloo = meson.get_compiler('cpp').find_library(
  'gloo',
  has_headers: 'gloo/transport/tcp/device.h',
  required: get_option('gloo').require(with_core),
)

abi_header = files('cshim/include/ddpffi.h')
abi_include = include_directories('cshim/include')
# Nothing is ever changed in the ABI or removed from it, so this stays.
soversion = '1'

subdir('cshim')
if with_python
  add_languages('c', native: false)
  subdir('ddpffi')
endif
if with_core and fs.is_dir('tests/native')
  subdir('tests/native')
  if fs.is_dir('tests/fuzz')
    subdir('tests/fuzz')
  endif
endif
