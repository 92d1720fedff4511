# The tests build and run these. Without libFuzzer they can only replay inputs.
has_libfuzzer = '-fsanitize=fuzzer-no-link' in get_option('cpp_args')
foreach target : ['checkpoint_file', 'control_messages', 'store_file', 'store_protocol']
  executable(
    target,
    [target + '.cpp', has_libfuzzer ? [] : 'replay.cpp'],
    link_args: has_libfuzzer ? '-fsanitize=fuzzer' : [],
    dependencies: threads_and_dl,
    link_with: core_parts,
    kwargs: settings,
  )
endforeach
