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

torch_dir = get_option('torch_dir')
without_torch = get_option('torch').disabled()
if without_torch or (with_python and not get_option('library'))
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
with_library = with_torch or (without_torch and not with_python)

abi_header = files('cshim/include/ddpffi.h')
abi_include = include_directories('cshim/include')
list_exports = [python, files('cshim/exports.py')]
# Nothing is ever changed in the ABI or removed from it, so this stays.
soversion = '1'

if with_library
  subdir('cshim')
endif
if with_python
  add_languages('c', native: false)
  subdir('ddpffi')
endif
if with_library and fs.is_dir('tests/native')
  subdir('tests/native')
endif
