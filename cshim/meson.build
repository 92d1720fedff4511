# The files of a unit are compiled as one, so a file-local name must be unique in its unit.
units = {
  'stores': files(
    'base/cpu_quota.cpp',
    'base/error.cpp',
    'base/fd.cpp',
    'base/json.cpp',
    'base/lookout.cpp',
    'base/meeting_wait.cpp',
    'base/process.cpp',
    'base/serial_queue.cpp',
    'base/text.cpp',
    'base/waiting.cpp',
    'base/warning.cpp',
    'base/wire.cpp',
    'net/address.cpp',
    'net/channel.cpp',
    'net/host.cpp',
    'net/socket.cpp',
    'store/backend.cpp',
    'store/connection.cpp',
    'store/environment.cpp',
    'store/file_backend.cpp',
    'store/launchers.cpp',
    'store/server.cpp',
    'store/service.cpp',
    'store/store.cpp',
    'store/table_backend.cpp',
    'store/tcp_store.cpp',
  ),
  'control': files(
    'control/agreement.cpp',
    'control/connect.cpp',
    'control/fault_report.cpp',
    'control/health.cpp',
    'control/histories.cpp',
    'control/inquiry.cpp',
    'control/inquiry_telling.cpp',
    'control/logbook.cpp',
    'control/mesh.cpp',
    'control/presence.cpp',
    'control/roster.cpp',
    'control/store_meeting.cpp',
    'control/survivors.cpp',
    'control/team.cpp',
    'control/topology.cpp',
    'control/trail.cpp',
    'control/waiting_room.cpp',
    'control/watch.cpp',
  ),
  'transports': files(
    'transport/network/network.cpp',
    'transport/shm/bell.cpp',
    'transport/shm/board.cpp',
    'transport/shm/engine.cpp',
    'transport/shm/moves.cpp',
    'transport/shm/peer_memory.cpp',
    'transport/shm/postbox.cpp',
    'transport/shm/private_pages.cpp',
    'transport/shm/reductions.cpp',
    'transport/shm/shared_memory.cpp',
    'transport/transport.cpp',
    'transport/two_level/moves.cpp',
    'transport/two_level/reductions.cpp',
    'transport/two_level/two_level.cpp',
  ),
  'groups': files(
    'collective/operation.cpp',
    'collective/request.cpp',
    'collective/runner.cpp',
    'collective/validator.cpp',
    'gpu/backend.cpp',
    'gpu/devices.cpp',
    'gpu/nccl_steps.cpp',
    'gpu/order.cpp',
    'group/backlog.cpp',
    'group/call_context.cpp',
    'group/completions.cpp',
    'group/formation.cpp',
    'group/group.cpp',
    'group/group_closing.cpp',
    'group/lane.cpp',
    'group/membership.cpp',
    'group/open_groups.cpp',
    'group/post_office.cpp',
    'group/tending.cpp',
    'group/unreported.cpp',
    'group/values.cpp',
    'group/work.cpp',
    'tensor/dtype.cpp',
    'tensor/layout.cpp',
    'tensor/owned.cpp',
    'tensor/tensor.cpp',
  ),
  'ddp': files(
    'ddp/arrivals.cpp',
    'ddp/bucket.cpp',
    'ddp/buffer_updates.cpp',
    'ddp/comm_hook.cpp',
    'ddp/model.cpp',
    'ddp/overlap.cpp',
    'ddp/plain_model_tensor.cpp',
    'ddp/reducer.cpp',
    'ddp/replicas.cpp',
    'ddp/shard.cpp',
    'ddp/sync.cpp',
  ),
  'abi': files(
    'abi/backend.cpp',
    'abi/boundary.cpp',
    'abi/bytes.cpp',
    'abi/collectives.cpp',
    'abi/cuda.cpp',
    'abi/ddp.cpp',
    'abi/error.cpp',
    'abi/group.cpp',
    'abi/handles.cpp',
    'abi/library.cpp',
    'abi/shard.cpp',
    'abi/store.cpp',
    'abi/tensor.cpp',
    'abi/values.cpp',
    'abi/work.cpp',
  ),
}

if with_torch
  subdir('torch')
else
  units += {'absent': files('torch/absent.cpp')}
  torch = []
  with_cuda = false
  library_tag = 'none'
endif

if not with_cuda
  units += {'no_cuda': files('torch/cuda_absent.cpp')}
endif

includes = [include_directories('.'), abi_include]
compile_args = [
  '-include',
  'abi/visibility.h',
  '-Werror=switch',
  '-DDDPFFI_VERSION="@0@"'.format(meson.project_version()),
]

parts = []
# For the tests, which put a stand-in in the place of CUDA.
parts_but_cuda = []
foreach name, sources : units
  part = static_library(
    name,
    sources,
    include_directories: includes,
    cpp_args: compile_args,
    dependencies: name.startswith('torch') ? torch : [],
    gnu_symbol_visibility: 'inlineshidden',
    override_options: ['unity=on', 'unity_size=100'],
  )
  parts += part
  parts_but_cuda += name.endswith('cuda') ? [] : part
endforeach

# The float kernels are built once for each instruction set, and chosen at run time.
kernel_builds = {'baseline': ['tensor/kernels.cpp', []]}
if host_machine.cpu_family() == 'x86_64'
  avx2 = ['-mavx2', '-mf16c']
  avx512 = avx2 + ['-mavx512bw', '-mavx512dq', '-mavx512vl', '-mprefer-vector-width=512']
  kernel_builds += {
    'avx2': ['tensor/kernels_vector.cpp', avx2 + '-DDDPFFI_KERNELS=kAvx2Kernels'],
    'avx512': ['tensor/kernels_vector.cpp', avx512 + '-DDDPFFI_KERNELS=kAvx512Kernels'],
  }
endif
foreach level, build : kernel_builds
  part = static_library(
    'kernels_' + level,
    build[0],
    include_directories: includes,
    # Fusing a multiply with an add would make the bits depend on the processor.
    cpp_args: [compile_args, '-ffp-contract=off', build[1]],
    gnu_symbol_visibility: 'inlineshidden',
    # The sanitizers' builds ask for no optimisation, and need none.
    override_options: get_option('optimization') == '0' ? [] : ['optimization=3'],
  )
  parts += part
  parts_but_cuda += part
endforeach

version_script = custom_target(
  input: abi_header,
  output: 'exports.map',
  command: [list_exports, 'version-script', '@INPUT@', '@OUTPUT@'],
)

torch_rpath = get_option('torch_rpath')
if torch_rpath == '' and with_torch
  torch_rpath = with_python ? '$ORIGIN/../torch/lib' : torch_dir / 'lib'
endif

# Last comes its own folder, for a program that ships it together with libtorch.
torch_rpath = (torch_rpath + ':$ORIGIN').strip(':')

libddpffi = shared_library(
  'ddpffi',
  dependencies: [torch, dependency('threads'), dependency('dl')],
  link_whole: parts,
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
  subdir('package')
  import('pkgconfig').generate(
    name: 'ddpffi',
    description: 'PyTorch\'s distributed layer behind a flat C ABI',
    libraries: ['-L${libdir}', '-lddpffi'],
    variables: with_torch ? {'torch_dir': torch_dir} : {},
  )
endif
