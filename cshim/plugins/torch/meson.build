if not fs.is_absolute(torch_dir)
  error('torch_dir must be an absolute path, but is', torch_dir)
endif
described = run_command(
  python,
  '-I',
  files('../../ddpffi/_build/torch_install.py'),
  torch_dir,
  check: false,
)
if described.returncode() != 0
  error(described.stderr().strip())
endif
torch_facts = {}
foreach line : described.stdout().splitlines()
  name = line.split('=')[0]
  torch_facts += {name: line.replace(name + '=', '')}
endforeach

cuda_obstacle = torch_facts['cuda_obstacle']
with_cuda = get_option('cuda').require(cuda_obstacle == '', error_message: cuda_obstacle).allowed()
library_tag = torch_facts[with_cuda ? 'cuda_tag' : 'cpu_tag']

# Flags and not find_library(), which would write this machine's path into the library.
torch_link_args = ['-L' + torch_dir / 'lib', '-ltorch_cpu', '-lc10']
torch_includes = [torch_dir / 'include', torch_dir / 'include/torch/csrc/api/include']
torch_compile_args = ['-DUSE_DISTRIBUTED', '-DUSE_C10D_GLOO']
if torch_facts['cxx11_abi'] == '0'
  add_project_arguments('-D_GLIBCXX_USE_CXX11_ABI=0', language: 'cpp')
endif

foreach folder : torch_includes
  torch_compile_args += '-isystem' + folder
endforeach
torch_compile_args += '-ffile-prefix-map=' + torch_dir + '=torch'

# The library uses torch's CUDA and NCCL, so it links neither.
if with_cuda
  torch_link_args += ['-ltorch_cuda', '-lc10_cuda']
  torch_compile_args += '-DUSE_C10D_NCCL'
  foreach folder : torch_facts['cuda_includes'].split(':')
    if folder != ''
      torch_compile_args += ['-isystem' + folder, '-ffile-prefix-map=' + folder + '=cuda']
    endif
  endforeach
endif

torch = declare_dependency(
  include_directories: 'compat/include',
  compile_args: torch_compile_args,
  link_args: torch_link_args,
)

summary({'torch': torch_dir, 'CUDA': with_cuda ? 'yes' : 'no ' + cuda_obstacle})

# Reading torch's headers is most of the cost, so there are few units, each of files that share them.
units += {
  'torch_c10d': files(
    'c10d_store.cpp',
    'compat/torch_release.cpp',
    'dispatch.cpp',
    'flight_log.cpp',
    'gloo.cpp',
    'gloo_link.cpp',
    'gloo_threads.cpp',
    'group_backend.cpp',
    'group_store.cpp',
    'stock.cpp',
    'stock_backend.cpp',
    'stock_transport.cpp',
    'torch_work.cpp',
  ),
  'torch_tensors': files('aten.cpp', 'autograd.cpp', 'model_tensor.cpp', 'sparse.cpp'),
}
if with_cuda
  units += {'torch_cuda': files('cuda.cpp', 'nccl.cpp', 'stock_calls.cpp')}
endif
