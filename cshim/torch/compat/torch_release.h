// The torch release that the library was built for, against the one that is loaded.
#pragma once

namespace ddpffi {

// "2.13.0", or "none".
const char* built_torch_release();
// "shm,gloo"
const char* built_backends();

// Another release may load without complaint and then corrupt the heap, because virtual tables
// change between them. So this runs before the first call into torch.
void require_matching_torch();

}  // namespace ddpffi
