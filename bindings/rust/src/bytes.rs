use std::ptr::null;

use crate::collectives::source_number;
use crate::error::check;
use crate::support::{c_slice, number, value, values};
use crate::{raw, Group, Result};

/// Calls on values whose lengths the receivers do not know.
impl Group {
    /// Returns every rank's value.
    pub fn all_gather_bytes(&self, value: impl AsRef<[u8]>) -> Result<Vec<Vec<u8>>> {
        let (mine, count) = (c_slice(value.as_ref()), self.size());
        values(count, |all| unsafe {
            raw::PG_allgather_bytes(self.raw(), &mine, number(count), null(), all)
        })
    }

    /// Returns every rank's value on the root, and none on the others.
    pub fn gather_bytes(&self, value: impl AsRef<[u8]>, root: usize) -> Result<Vec<Vec<u8>>> {
        let (mine, count) = (
            c_slice(value.as_ref()),
            if self.rank() == root { self.size() } else { 0 },
        );
        values(count, |all| unsafe {
            raw::PG_gather_bytes(self.raw(), &mine, number(count), number(root), null(), all)
        })
    }

    /// Returns the root's value. The others' is ignored.
    pub fn broadcast_bytes(&self, sent: impl AsRef<[u8]>, root: usize) -> Result<Vec<u8>> {
        let mine = c_slice(sent.as_ref());
        value(|got| unsafe {
            raw::PG_broadcast_bytes(self.raw(), &mine, 1, number(root), null(), got)
        })
    }

    /// Returns the root's value `r` on rank `r`. The others pass an empty list.
    pub fn scatter_bytes(&self, sent: &[impl AsRef<[u8]>], root: usize) -> Result<Vec<u8>> {
        let all = Vec::from_iter(sent.iter().map(|each| c_slice(each.as_ref())));
        value(|got| unsafe {
            raw::PG_scatter_bytes(
                self.raw(),
                all.as_ptr(),
                number(all.len()),
                number(root),
                null(),
                got,
            )
        })
    }

    /// Sends a value, and waits until [`recv_bytes`](Self::recv_bytes) has received it.
    pub fn send_bytes(&self, value: impl AsRef<[u8]>, destination: usize, tag: u32) -> Result<()> {
        let mine = c_slice(value.as_ref());
        check(unsafe {
            raw::PG_send_bytes(
                self.raw(),
                &mine,
                1,
                number(destination),
                tag.into(),
                null(),
            )
        })
    }

    /// Receives a value from the source, or from any rank. Returns it with the sender.
    pub fn recv_bytes(&self, source: Option<usize>, tag: u32) -> Result<(Vec<u8>, usize)> {
        let (source, mut sender) = (source_number(source), 0);
        let got = value(|got| unsafe {
            raw::PG_recv_bytes(self.raw(), 1, source, tag.into(), null(), &mut sender, got)
        })?;
        Ok((got, sender as usize))
    }
}
