use std::ffi::CString;
use std::time::Duration;
use std::{ptr, thread};

use crate::error::check;
use crate::support::*;
use crate::{raw, Result, Store};

/// How a [`Group`] is formed. A subgroup's defaults are its parent's.
#[derive(Clone, Debug, Default)]
pub struct GroupOptions {
    /// "auto" (the default), "shm", "gloo" or "nccl".
    pub backend: Option<String>,
    /// For the rendezvous and for each call. The default is 30 minutes.
    pub timeout: Option<Duration>,
    /// Skips the comparison of calls across ranks, where that costs time.
    pub skip_check: bool,
    /// Joins a job whose other ranks run stock torch.distributed with Gloo.
    pub join_stock: bool,
}

impl GroupOptions {
    /// The struct, and the text that it points to.
    pub(crate) fn convert(&self) -> Result<(raw::DdpGroupOptions, Option<CString>)> {
        let backend = self.backend.as_ref().map(c_text).transpose()?;
        let given = raw::DdpGroupOptions {
            struct_size: struct_size::<raw::DdpGroupOptions>(),
            timeout_ms: milliseconds(self.timeout),
            backend: text_or_null(&backend),
            skip_check: self.skip_check.into(),
            join_stock: self.join_stock.into(),
            ..Default::default()
        };
        Ok((given, backend))
    }
}

/// One rank's end of a process group. Every rank makes the same collective calls in the same order.
#[derive(Debug)]
pub struct Group {
    handle: Handle<raw::DdpGroup>,
    rank: usize,
    size: usize,
    is_owned: bool,
}

type NewGroup = *mut *mut raw::DdpGroup;

impl Group {
    /// A group whose handle is another's to free.
    pub(crate) fn lent(handle: *mut raw::DdpGroup) -> Result<Self> {
        let rank = result(|rank| unsafe { raw::PG_rank(handle, rank) })? as usize;
        let size = result(|size| unsafe { raw::PG_size(handle, size) })? as usize;
        Ok(Self {
            handle: Handle(handle),
            rank,
            size,
            is_owned: false,
        })
    }

    fn adopt(call: impl FnOnce(NewGroup) -> *mut raw::DdpError) -> Result<Option<Self>> {
        let handle = handle(call)?;
        if handle.is_null() {
            return Ok(None);
        }
        let mut group = Self::lent(handle)?;
        group.is_owned = true;
        Ok(Some(group))
    }

    fn form(call: impl FnOnce(NewGroup) -> *mut raw::DdpError) -> Result<Self> {
        Ok(Self::adopt(call)?.expect("this call always gives a group"))
    }

    /// Blocks until all ranks have called it with the same store.
    pub fn new(store: &Store, rank: usize, size: usize, options: &GroupOptions) -> Result<Self> {
        let (given, _backend) = options.convert()?;
        Self::form(|group| unsafe {
            raw::PG_New(store.raw(), number(rank), number(size), &given, group)
        })
    }

    /// Joins the job that `ddpffi run`, torchrun, mpirun or srun started this process in.
    pub fn from_env(options: &GroupOptions) -> Result<Self> {
        Self::from_url("env://", None, None, options)
    }

    /// Forms a group at `env://`, `tcp://host:port` or `file:///path`. A missing rank or size is
    /// read from the URL's query, or else from the environment.
    pub fn from_url(
        url: &str,
        rank: Option<usize>,
        size: Option<usize>,
        options: &GroupOptions,
    ) -> Result<Self> {
        let (url, (given, _backend)) = (c_text(url)?, options.convert()?);
        let (rank, size) = (rank.map_or(-1, number), size.map_or(-1, number));
        Self::form(|group| unsafe { raw::PG_NewFromURL(url.as_ptr(), rank, size, &given, group) })
    }

    /// Waits until a running group calls [`grow`](Self::grow) with the same store.
    pub fn join(store: &Store, options: &GroupOptions) -> Result<Self> {
        let (given, _backend) = options.convert()?;
        Self::form(|group| unsafe { raw::PG_NewJoined(store.raw(), &given, group) })
    }

    /// Tells the peers if this rank cannot make its collective call, so that they do not wait.
    pub(crate) fn or_refuse<T>(&self, arguments: Result<T>) -> Result<T> {
        arguments.inspect_err(|error| unsafe {
            raw::Error_Free(raw::PG_refuse(
                self.raw(),
                c_message(&error.to_string()).as_ptr(),
            ));
        })
    }

    /// A collective in which the ranks of each color form a group, ordered by key and then by rank.
    pub fn split(
        &self,
        color: Option<usize>,
        key: i64,
        options: &GroupOptions,
    ) -> Result<Option<Self>> {
        let (color, (given, _backend)) =
            (color.map_or(-1, number), self.or_refuse(options.convert())?);
        Self::adopt(|group| unsafe { raw::PG_NewSplit(self.raw(), color, key, &given, group) })
    }

    /// A collective in which these ranks form a group, in this order. The others get `None`.
    pub fn subgroup(&self, ranks: &[usize], options: &GroupOptions) -> Result<Option<Self>> {
        let (ranks, (given, _backend)) = (numbers(ranks), self.or_refuse(options.convert())?);
        Self::adopt(|group| unsafe {
            raw::PG_NewSubgroup(
                self.raw(),
                ranks.as_ptr(),
                number(ranks.len()),
                &given,
                group,
            )
        })
    }

    /// A group of the surviving ranks, each of which calls this once. A rank that is silent for the
    /// timeout is left out. The default is the group's timeout and 2 seconds.
    pub fn shrink(&self, timeout: Option<Duration>) -> Result<Self> {
        Self::form(|group| unsafe { raw::PG_NewShrunk(self.raw(), milliseconds(timeout), group) })
    }

    /// A collective that admits the processes that wait in [`join`](Self::join). It returns the
    /// group to use from now on, or `None` if none waits.
    pub fn grow(&self, store: &Store) -> Result<Option<Self>> {
        Self::adopt(|group| unsafe { raw::PG_NewGrown(self.raw(), store.raw(), group) })
    }

    /// Leaves the group, as dropping it does, but returns the error of work that was lost.
    pub fn close(mut self) -> Result<()> {
        self.is_owned = false;
        check(unsafe { raw::PG_Free(self.raw()) })
    }

    /// Ends blocked and pending calls, here and on the peers. Any thread may call it.
    pub fn abort(&self) -> Result<()> {
        check(unsafe { raw::PG_abort(self.raw()) })
    }

    /// The handle, for calls through [`raw`]. This object goes on owning it.
    pub fn raw(&self) -> *mut raw::DdpGroup {
        self.handle.0
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The backend that was chosen: "shm", "gloo" or "nccl".
    pub fn backend(&self) -> Result<String> {
        let mut name = ptr::null();
        check(unsafe { raw::PG_backend(self.raw(), &mut name) })?;
        Ok(unsafe { lent_text(name) })
    }

    /// This rank's number among the group's ranks on its host.
    pub fn local_rank(&self) -> Result<usize> {
        Ok(result(|rank| unsafe { raw::PG_local_rank(self.raw(), rank) })? as usize)
    }

    /// The number of the group's ranks on this host.
    pub fn local_size(&self) -> Result<usize> {
        Ok(result(|size| unsafe { raw::PG_local_size(self.raw(), size) })? as usize)
    }

    /// The number that a rank has in the group that the first split started from.
    pub fn global_rank(&self, rank: usize) -> Result<usize> {
        Ok(
            result(|global| unsafe { raw::PG_global_rank(self.raw(), number(rank), global) })?
                as usize,
        )
    }

    /// The ranks of the old group that a shrunk group lacks.
    pub fn lost_ranks(&self) -> Result<Vec<usize>> {
        let mut ranks = ptr::null();
        let count = result(|count| unsafe { raw::PG_lost_ranks(self.raw(), &mut ranks, count) })?;
        Ok(unsafe { lent_slice(ranks, count) }
            .iter()
            .map(|&rank| rank as usize)
            .collect())
    }

    /// Whether the group has failed, or this rank has heard that a peer has.
    pub fn has_failed(&self) -> Result<bool> {
        Ok(result(|failed| unsafe { raw::PG_has_failed(self.raw(), failed) })? != 0)
    }

    /// What this rank has done in the group, as a JSON object.
    pub fn stats(&self) -> Result<String> {
        let json = value(|json| unsafe { raw::PG_stats(self.raw(), json) })?;
        Ok(String::from_utf8_lossy(&json).into_owned())
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.is_owned {
            let free = if thread::panicking() {
                raw::PG_FreeAfterError
            } else {
                raw::PG_FreeInFinalizer
            };
            unsafe { raw::Error_Free(free(self.raw())) }
        }
    }
}
