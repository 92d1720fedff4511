if not fs.is_absolute(torch_dir)
  error('torch_dir must be an absolute path, but is', torch_dir)
endif
described = run_command(
  python,
  '-I',
  files('../../../ddpffi/_build/torch_install.py'),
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
plugin_tag = torch_facts[with_cuda ? 'cuda_tag' : 'cpu_tag']

# Flags and not find_library(), which would write this machine's path into the plug-in.
torch_link_args = ['-L' + torch_dir / 'lib', '-ltorch_cpu', '-lc10']
torch_includes = [torch_dir / 'include', torch_dir / 'include/torch/csrc/api/include']
torch_compile_args = ['-DUSE_DISTRIBUTED', '-DUSE_C10D_GLOO']

foreach folder : torch_includes
  torch_compile_args += '-isystem' + folder
endforeach
torch_compile_args += '-ffile-prefix-map=' + torch_dir + '=torch'

# The plug-in uses torch's CUDA and NCCL, so it links neither.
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
torch_units = {
  'torch_c10d': files(
    'backend/attach.cpp',
    'backend/c10d_store.cpp',
    'backend/dispatch.cpp',
    'backend/flight_recorder.cpp',
    'backend/torch_work.cpp',
    'gloo/context.cpp',
    'interop/c10d_transport.cpp',
    'interop/gloo_threads.cpp',
    'plugin.cpp',
  ),
  'torch_tensors': files(
    'autograd/hooks.cpp',
    'autograd/model_tensor.cpp',
    'tensor/aten.cpp',
    'tensor/sparse.cpp',
  ),
}
if with_cuda
  torch_units += {'torch_cuda': files('cuda/c10d_calls.cpp', 'cuda/cuda.cpp', 'cuda/nccl.cpp')}
endif
torch_parts = []
foreach name, sources : torch_units
  torch_parts += static_library(
    name,
    sources,
    include_directories: includes,
    cpp_args: compile_args,
    # Otherwise this folder's tensor/ would hide the core's.
    implicit_include_directories: false,
    dependencies: torch,
    gnu_symbol_visibility: 'hidden',
    override_options: unity,
  )
endforeach

torch_rpath = get_option('torch_rpath')
if torch_rpath == ''
  torch_rpath = with_python ? '$ORIGIN/../torch/lib' : torch_dir / 'lib'
endif
# Last comes the plug-in's own folder, for a program that ships it together with libtorch.
torch_rpath += ':$ORIGIN'
