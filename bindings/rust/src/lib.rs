#![doc = include_str!("../README.md")]

mod builtin_hook;
mod bytes;
mod collectives;
mod error;
mod group;
mod hook;
mod job;
pub mod raw;
mod reducer;
mod sampler;
mod store;
mod support;
mod tensor;
mod work;

pub use builtin_hook::BuiltinHook;
pub use collectives::Op;
pub use error::{Error, ErrorCode, Result};
pub use group::{Group, GroupOptions};
pub use hook::{Bucket, Hook};
pub use job::{Job, JobOptions, State, Stopper};
pub use reducer::{Divergence, Key, Reducer, ReducerOptions};
pub use sampler::{Sampler, Tail};
pub use store::{Store, StoreOptions};
pub use tensor::{Bf16, Complex, Element, Tensor, TensorMut, F16};
pub use work::{Scope, Work};

use support::result;

/// The version of the loaded library's C ABI.
pub fn abi_version() -> i32 {
    unsafe { raw::ddpffi_abi_version() }
}

/// The launcher's number for this process among the ranks of its host.
pub fn local_rank() -> Result<Option<usize>> {
    Ok(result(|rank| unsafe { raw::ddpffi_local_rank(rank) })?
        .try_into()
        .ok())
}

/// How many ranks the launcher has started on all hosts.
pub fn world_size() -> Result<Option<usize>> {
    Ok(result(|size| unsafe { raw::ddpffi_world_size(size) })?
        .try_into()
        .ok())
}
