# The float kernels are built once for each instruction set, and chosen at run time.
kernel_builds = {'baseline': ['kernels.cpp', []]}
if host_machine.cpu_family() == 'x86_64'
  avx2 = ['-mavx2', '-mf16c']
  avx512 = avx2 + ['-mavx512bw', '-mavx512dq', '-mavx512vl', '-mprefer-vector-width=512']
  kernel_builds += {
    'avx2': ['kernels_vector.cpp', avx2 + '-DDDPFFI_KERNELS=kAvx2Kernels'],
    'avx512': ['kernels_vector.cpp', avx512 + '-DDDPFFI_KERNELS=kAvx512Kernels'],
  }
endif

kernels = []
foreach level, build : kernel_builds
  kernels += static_library(
    'kernels_' + level,
    build[0],
    include_directories: includes,
    # Fusing a multiply with an add would make the bits depend on the processor.
    cpp_args: [compile_args, '-ffp-contract=off', build[1]],
    gnu_symbol_visibility: 'inlineshidden',
    override_options: ['optimization=3'],
  )
endforeach
