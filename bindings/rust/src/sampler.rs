use crate::error::check;
use crate::support::{number, result, struct_size};
use crate::{raw, Result};

/// What happens when the ranks cannot all have as many samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(i32)]
pub enum Tail {
    /// The epoch's first samples are repeated.
    #[default]
    Pad = raw::DDP_TAIL_PAD,
    /// The last are left out.
    Drop = raw::DDP_TAIL_DROP,
    /// Some ranks have one more: see [`Reducer::join`](crate::Reducer::join).
    Uneven = raw::DDP_TAIL_UNEVEN,
}

/// Shares out a data set in the order of torch's `DistributedSampler`.
#[derive(Clone, Debug, Default)]
pub struct Sampler {
    /// The size of the data set.
    pub samples: usize,
    /// The order depends on the sum of this and the epoch.
    pub seed: i64,
    /// The epoch, from 0.
    pub epoch: usize,
    /// How many samples all ranks together have already taken in this epoch.
    pub start: usize,
    /// Keeps the samples in ascending order.
    pub skip_shuffle: bool,
    /// What happens to the last samples.
    pub tail: Tail,
}

impl Sampler {
    /// One rank's share of the epoch. It sends nothing.
    pub fn indices(&self, rank: usize, size: usize) -> Result<Vec<usize>> {
        #[allow(clippy::needless_update)] // The struct may grow.
        let options = raw::DdpShardOptions {
            struct_size: struct_size::<raw::DdpShardOptions>(),
            seed: self.seed,
            epoch: number(self.epoch),
            start: number(self.start),
            skip_shuffle: self.skip_shuffle.into(),
            tail: self.tail as i32,
            ..Default::default()
        };
        let (samples, rank, size) = (number(self.samples), number(rank), number(size));
        let length = result(|length| unsafe {
            raw::ddpffi_shard_length(samples, rank, size, &options, length)
        })?;
        let mut indices = vec![0_usize; length as usize];
        let place = indices.as_mut_ptr().cast();
        check(unsafe { raw::ddpffi_shard_indices(samples, rank, size, &options, length, place) })?;
        Ok(indices)
    }
}
