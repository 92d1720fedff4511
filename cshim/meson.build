# The files of a unit are compiled as one, so a file-local name must be unique in its unit.
units = {
  'stores': files(
    'base/cgroup.cpp',
    'base/error.cpp',
    'base/executor.cpp',
    'base/fd.cpp',
    'base/process.cpp',
    'base/text.cpp',
    'base/waiting.cpp',
    'base/warning.cpp',
    'loader/plugin.cpp',
    'loader/torch_plugin.cpp',
    'monitor/json.cpp',
    'monitor/monitor.cpp',
    'monitor/rendezvous_wait.cpp',
    'monitor/thread_wait.cpp',
    'monitor/ticks.cpp',
    'net/address.cpp',
    'net/channel.cpp',
    'net/foreign_sockets.cpp',
    'net/host.cpp',
    'net/key.cpp',
    'net/openssl.cpp',
    'net/pending.cpp',
    'net/socket.cpp',
    'net/tls.cpp',
    'net/user.cpp',
    'store/admission.cpp',
    'store/backend.cpp',
    'store/connection.cpp',
    'store/environment.cpp',
    'store/file_backend.cpp',
    'store/hash_backend.cpp',
    'store/launchers.cpp',
    'store/server.cpp',
    'store/service.cpp',
    'store/store.cpp',
    'store/tcp_store.cpp',
  ),
  'control': files(
    'bootstrap/addresses.cpp',
    'bootstrap/connect.cpp',
    'bootstrap/liveness.cpp',
    'bootstrap/rendezvous.cpp',
    'control/agreement.cpp',
    'control/call_log.cpp',
    'control/health.cpp',
    'control/histories.cpp',
    'control/peer_table.cpp',
    'control/team.cpp',
    'control/wait_context.cpp',
    'diagnostics/launcher_report.cpp',
    'diagnostics/stall_detector.cpp',
    'diagnostics/status_entry.cpp',
    'diagnostics/wait_chain.cpp',
    'links/link_poller.cpp',
    'links/mesh.cpp',
    'links/topology.cpp',
    'links/vote_log.cpp',
  ),
  'transports': files(
    'transport/hierarchical/hierarchical.cpp',
    'transport/hierarchical/pipeline.cpp',
    'transport/network/choice.cpp',
    'transport/network/exchange.cpp',
    'transport/network/gloo.cpp',
    'transport/network/network.cpp',
    'transport/network/quantized.cpp',
    'transport/shm/engine.cpp',
    'transport/shm/fifo.cpp',
    'transport/shm/futex_event.cpp',
    'transport/shm/peer_memory.cpp',
    'transport/shm/private_pages.cpp',
    'transport/shm/segment.cpp',
    'transport/shm/shared_memory.cpp',
    'transport/transport.cpp',
  ),
  'groups': files(
    'collective/request.cpp',
    'collective/runner.cpp',
    'collective/validator.cpp',
    'gpu/backend.cpp',
    'gpu/devices.cpp',
    'gpu/nccl_steps.cpp',
    'gpu/nccl_thread.cpp',
    'gpu/order.cpp',
    'gpu/watchdog.cpp',
    'group/byte_calls.cpp',
    'group/c10d_queue.cpp',
    'group/call_context.cpp',
    'group/call_hook.cpp',
    'group/create.cpp',
    'group/group.cpp',
    'group/open_groups.cpp',
    'group/waits.cpp',
    'p2p/between_hosts.cpp',
    'p2p/engine.cpp',
    'p2p/failure_check.cpp',
    'p2p/gloo_stream.cpp',
    'p2p/matching.cpp',
    'p2p/within_host.cpp',
    'tensor/bytes.cpp',
    'tensor/dtype.cpp',
    'tensor/layout.cpp',
    'tensor/overlap.cpp',
    'tensor/owned.cpp',
    'tensor/tensor.cpp',
    'work/completions.cpp',
    'work/unreported.cpp',
    'work/work.cpp',
  ),
  'ddp': files(
    'ddp/arrivals.cpp',
    'ddp/buckets/bucket.cpp',
    'ddp/buckets/comm_hook.cpp',
    'ddp/buckets/overlap.cpp',
    'ddp/buckets/taken_gradients.cpp',
    'ddp/buffer_updates.cpp',
    'ddp/model.cpp',
    'ddp/plain_model_tensor.cpp',
    'ddp/reducer.cpp',
    'ddp/replicas.cpp',
    'ddp/shard.cpp',
    'ddp/sync.cpp',
    'ddp/sync_agreement.cpp',
  ),
  'elastic': files(
    'elastic/checkpoint.cpp',
    'elastic/consensus.cpp',
    'elastic/job.cpp',
    'elastic/join_queue.cpp',
    'elastic/membership.cpp',
    'elastic/replica.cpp',
    'elastic/safetensors.cpp',
    'elastic/state.cpp',
    'elastic/succession.cpp',
    'elastic/transfer.cpp',
    'elastic/witnesses.cpp',
  ),
  'abi': files(
    'abi/backend.cpp',
    'abi/boundary.cpp',
    'abi/byte_calls.cpp',
    'abi/collectives.cpp',
    'abi/cuda.cpp',
    'abi/ddp.cpp',
    'abi/error.cpp',
    'abi/group.cpp',
    'abi/handles.cpp',
    'abi/job.cpp',
    'abi/library.cpp',
    'abi/store.cpp',
    'abi/tensor.cpp',
    'abi/work.cpp',
  ),
}

includes = [include_directories('.'), abi_include]
compile_args = [
  '-include',
  'abi/visibility.h',
  '-Werror=switch',
  '-fvisibility-inlines-hidden',
  # With these two, calls cost little more than they would within a single library.
  '-fno-semantic-interposition',
  '-fno-plt',
  '-DDDPFFI_VERSION="@0@"'.format(meson.project_version()),
]
unity = ['unity=on', 'unity_size=100']
threads_and_dl = [dependency('threads'), dependency('dl')]
# Our threads, and torch's hooks into the plug-in, outlive a dlclose().
never_unload = '-Wl,-z,nodelete'

if with_core
  core_parts = []
  foreach name, sources : units
    settings = {'include_directories': includes, 'cpp_args': compile_args, 'override_options': unity}
    if name == 'abi'
      abi_part = static_library(name, sources, kwargs: settings)
    else
      core_parts += static_library(name, sources, kwargs: settings)
    endif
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
    core_parts += static_library(
      'kernels_' + level,
      build[0],
      include_directories: includes,
      # Fusing a multiply with an add would make the bits depend on the processor.
      cpp_args: [compile_args, '-ffp-contract=off', build[1]],
      # The sanitizers' builds ask for no optimisation, and need none.
      override_options: get_option('optimization') == '0' ? [] : ['optimization=3'],
    )
  endforeach

  build_id = custom_target(
    output: 'build-id',
    command: [python, '-I', files('../ddpffi/_build/sources.py')],
    capture: true,
    build_always_stale: true,
  )
  exports = custom_target(
    input: [abi_header, build_id],
    output: ['abi.map', 'core.map'],
    command: [python, files('exports.py'), '@INPUT@', '@OUTPUT@'],
  )

  # Both the C ABI and the plug-ins are built on this library. Its interface is C++, and private.
  core = shared_library(
    'ddpffi-core',
    dependencies: threads_and_dl,
    link_whole: core_parts,
    link_args: ['-Wl,--version-script=' + exports[1].full_path(), '-Wl,-Bsymbolic', never_unload],
    link_depends: exports,
    install: not with_python,
  )
  on_core = declare_dependency(link_with: core, dependencies: threads_and_dl)

  libddpffi = shared_library(
    'ddpffi',
    dependencies: on_core,
    link_whole: abi_part,
    link_args: [
      '-Wl,--version-script=' + exports[0].full_path(),
      # A function of the header that nothing defines is an error.
      '-Wl,--no-undefined-version',
      never_unload,
    ],
    link_depends: exports,
    install_rpath: '$ORIGIN',
    soversion: soversion,
    install: not with_python,
  )
else
  on_core = declare_dependency(link_args: get_option('core'), dependencies: threads_and_dl)
endif

plugin_link_args = ['-Wl,--version-script=' + meson.current_source_dir() / 'plugins/exports.map', never_unload]
gloo_plugin = []
if system_gloo.found()
  gloo_plugin = shared_library(
    'ddpffi-gloo',
    'plugins/gloo/plugin.cpp',
    include_directories: includes,
    cpp_args: compile_args,
    dependencies: [on_core, system_gloo],
    gnu_symbol_visibility: 'hidden',
    link_args: plugin_link_args,
    install_rpath: '$ORIGIN',
    install: not with_python,
  )
endif

if with_torch
  subdir('plugins/torch')
  # It is declared here so that it lies beside the library in the build folder too.
  torch_plugin = shared_library(
    'ddpffi-torch',
    dependencies: [on_core, torch],
    link_whole: torch_parts,
    link_args: plugin_link_args,
    build_rpath: torch_rpath,
    install_rpath: torch_rpath,
    install: not with_python,
  )
endif

if with_core and not with_python
  install_headers(abi_header)
  subdir('package')
  import('pkgconfig').generate(
    name: 'ddpffi',
    description: 'PyTorch\'s distributed layer behind a flat C ABI',
    libraries: ['-L${libdir}', '-lddpffi'],
    variables: with_torch ? {'torch_dir': torch_dir} : {},
  )
endif
