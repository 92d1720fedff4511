use std::ffi::{c_char, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use crate::error::check;
use crate::support::*;
use crate::{raw, Result};

/// How a [`Store`] is opened. All but the timeout are for [`Store::tcp`].
#[derive(Clone, Debug, Default)]
pub struct StoreOptions {
    /// For connecting and for calls that wait. The default is 30 minutes.
    pub timeout: Option<Duration>,
    /// Starts the server in this process.
    pub is_master: bool,
    /// Makes the master wait until so many stores have connected, its own included.
    pub wait_for: Option<usize>,
    /// The default is loopback if the host is loopback, and else every interface.
    pub bind_address: Option<String>,
}

/// Keys and values, through which ranks find each other.
#[derive(Debug)]
pub struct Store(pub(crate) Handle<raw::DdpStore>);

fn with_keys<T>(
    keys: impl IntoIterator<Item = impl AsRef<str>>,
    call: impl FnOnce(*const *const c_char, usize) -> Result<T>,
) -> Result<T> {
    let keys = keys
        .into_iter()
        .map(|key| c_text(key.as_ref()))
        .collect::<Result<Vec<CString>>>()?;
    let pointers = Vec::from_iter(keys.iter().map(|key| key.as_ptr()));
    call(pointers.as_ptr(), pointers.len())
}

impl Store {
    fn open(
        options: &StoreOptions,
        call: impl FnOnce(*const raw::DdpStoreOptions, *mut *mut raw::DdpStore) -> *mut raw::DdpError,
    ) -> Result<Self> {
        let address = options.bind_address.as_ref().map(c_text).transpose()?;
        #[allow(clippy::needless_update)] // The struct may grow.
        let given = raw::DdpStoreOptions {
            struct_size: struct_size::<raw::DdpStoreOptions>(),
            timeout_ms: milliseconds(options.timeout),
            world_size: options.wait_for.map_or(0, number),
            bind_address: text_or_null(&address),
            is_master: options.is_master.into(),
            wait_for_workers: options.wait_for.is_some().into(),
            ..Default::default()
        };
        Ok(Self(Handle(handle(|store| call(&given, store))?)))
    }

    /// Connects to the server at this place, or starts it. A master takes a free port for 0.
    pub fn tcp(host: &str, port: u16, options: &StoreOptions) -> Result<Self> {
        let host = c_text(host)?;
        Self::open(options, |given, store| unsafe {
            raw::Store_NewTCP(host.as_ptr(), port.into(), given, store)
        })
    }

    /// Keeps its values in a file, which the last of `world_size` stores removes.
    pub fn file(
        path: impl AsRef<Path>,
        world_size: Option<usize>,
        options: &StoreOptions,
    ) -> Result<Self> {
        let (path, size) = (
            c_text(path.as_ref().as_os_str().as_bytes())?,
            world_size.map_or(0, number),
        );
        Self::open(options, |given, store| unsafe {
            raw::Store_NewFile(path.as_ptr(), size, given, store)
        })
    }

    /// Keeps its values in this process, for ranks that are threads.
    pub fn hash(options: &StoreOptions) -> Result<Self> {
        Self::open(options, |given, store| unsafe {
            raw::Store_NewHash(given, store)
        })
    }

    /// The store that [`Group::from_url`](crate::Group::from_url) would use.
    pub fn from_url(
        url: &str,
        rank: Option<usize>,
        size: Option<usize>,
        options: &StoreOptions,
    ) -> Result<Self> {
        let (url, mut rank, mut size) = (
            c_text(url)?,
            rank.map_or(-1, number),
            size.map_or(-1, number),
        );
        Self::open(options, |given, store| unsafe {
            raw::Store_NewFromURL(url.as_ptr(), &mut rank, &mut size, given, store)
        })
    }

    /// The part of the store whose keys start with the prefix and a slash.
    pub fn with_prefix(&self, prefix: &str) -> Result<Self> {
        let prefix = c_text(prefix)?;
        Ok(Self(Handle(handle(|store| unsafe {
            raw::Store_NewPrefix(prefix.as_ptr(), self.raw(), store)
        })?)))
    }

    /// The handle, for calls through [`raw`]. This object goes on owning it.
    pub fn raw(&self) -> *mut raw::DdpStore {
        self.0 .0
    }

    /// Stores a value.
    pub fn set(&self, key: &str, value: impl AsRef<[u8]>) -> Result<()> {
        let bytes = c_slice(value.as_ref());
        check(unsafe { raw::Store_set(self.raw(), c_text(key)?.as_ptr(), bytes.data, bytes.size) })
    }

    /// Adds bytes to the end of a value.
    pub fn append(&self, key: &str, value: impl AsRef<[u8]>) -> Result<()> {
        let bytes = c_slice(value.as_ref());
        check(unsafe {
            raw::Store_append(self.raw(), c_text(key)?.as_ptr(), bytes.data, bytes.size)
        })
    }

    /// Waits for the key, and returns its value.
    pub fn get(&self, key: &str) -> Result<Vec<u8>> {
        let key = c_text(key)?;
        value(|value| unsafe { raw::Store_get(self.raw(), key.as_ptr(), value) })
    }

    /// Adds to a counter, which starts at 0, and returns the total.
    pub fn add(&self, key: &str, amount: i64) -> Result<i64> {
        let key = c_text(key)?;
        result(|total| unsafe { raw::Store_add(self.raw(), key.as_ptr(), amount, total) })
    }

    /// Stores `desired` if the key holds `expected`, or is missing and `expected` is empty. Returns
    /// what the key holds afterwards, or `expected` if it is still missing.
    pub fn compare_set(
        &self,
        key: &str,
        expected: impl AsRef<[u8]>,
        desired: impl AsRef<[u8]>,
    ) -> Result<Vec<u8>> {
        let (key, old, new) = (
            c_text(key)?,
            c_slice(expected.as_ref()),
            c_slice(desired.as_ref()),
        );
        value(|current| unsafe {
            raw::Store_compare_set(
                self.raw(),
                key.as_ptr(),
                old.data,
                old.size,
                new.data,
                new.size,
                current,
            )
        })
    }

    /// Removes a key, and returns whether it existed.
    pub fn delete(&self, key: &str) -> Result<bool> {
        let key = c_text(key)?;
        Ok(
            result(|existed| unsafe { raw::Store_delete_key(self.raw(), key.as_ptr(), existed) })?
                != 0,
        )
    }

    /// Waits until all the keys exist.
    pub fn wait(&self, keys: &[impl AsRef<str>]) -> Result<()> {
        with_keys(keys, |keys, count| {
            check(unsafe { raw::Store_wait(self.raw(), keys, number(count), 0) })
        })
    }

    /// Whether all the keys exist.
    pub fn has(&self, keys: &[impl AsRef<str>]) -> Result<bool> {
        with_keys(keys, |keys, count| {
            Ok(
                result(|exist| unsafe {
                    raw::Store_check(self.raw(), keys, number(count), exist)
                })? != 0,
            )
        })
    }

    /// Waits for the keys, and returns their values.
    pub fn multi_get(&self, keys: &[impl AsRef<str>]) -> Result<Vec<Vec<u8>>> {
        with_keys(keys, |keys, count| {
            values(count, |values| unsafe {
                raw::Store_multi_get(self.raw(), keys, number(count), values)
            })
        })
    }

    /// Stores several values at once.
    pub fn multi_set(&self, entries: &[(impl AsRef<str>, impl AsRef<[u8]>)]) -> Result<()> {
        let values = Vec::from_iter(entries.iter().map(|(_, value)| c_slice(value.as_ref())));
        with_keys(entries.iter().map(|(key, _)| key), |keys, count| {
            check(unsafe { raw::Store_multi_set(self.raw(), keys, values.as_ptr(), number(count)) })
        })
    }

    /// The number of keys.
    pub fn num_keys(&self) -> Result<usize> {
        Ok(result(|count| unsafe { raw::Store_num_keys(self.raw(), count) })? as usize)
    }

    /// Sets how long the store's calls wait.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        check(unsafe { raw::Store_set_timeout(self.raw(), milliseconds(Some(timeout))) })
    }

    /// The server's port, for a TCP store.
    pub fn port(&self) -> Result<u16> {
        Ok(result(|port| unsafe { raw::Store_port(self.raw(), port) })? as u16)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        unsafe { raw::Error_Free(raw::Store_Free(self.raw())) }
    }
}
