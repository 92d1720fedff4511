//! Conversions between Rust's values and the C ABI's.

use std::any::Any;
use std::ffi::{c_char, CStr, CString};
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;
use std::{ptr, slice};

use crate::error::check;
use crate::{raw, Error, ErrorCode, Result};

/// A handle is a number that the library checks, and that any thread may use.
#[derive(Debug)]
pub(crate) struct Handle<T>(pub *mut T);

unsafe impl<T> Send for Handle<T> {}
unsafe impl<T> Sync for Handle<T> {}

/// Calls a function whose last parameter receives a number or a struct.
pub(crate) fn result<T: Default>(call: impl FnOnce(*mut T) -> *mut raw::DdpError) -> Result<T> {
    let mut value = T::default();
    check(call(&mut value))?;
    Ok(value)
}

/// Calls a function whose last parameter receives a handle.
pub(crate) fn handle<T>(call: impl FnOnce(*mut *mut T) -> *mut raw::DdpError) -> Result<*mut T> {
    let mut value = ptr::null_mut();
    check(call(&mut value))?;
    Ok(value)
}

/// Calls a function whose last parameter receives so many values of bytes.
pub(crate) fn values(
    count: usize,
    call: impl FnOnce(*mut *mut raw::DdpBytes) -> *mut raw::DdpError,
) -> Result<Vec<Vec<u8>>> {
    let mut handles = vec![ptr::null_mut(); count];
    check(call(handles.as_mut_ptr()))?;
    let take = |bytes: *mut raw::DdpBytes| {
        let view = result(|view| unsafe { raw::Bytes_view(bytes, view) })?;
        let value = unsafe { lent_slice(view.data.cast::<u8>(), view.size) }.to_vec();
        check(unsafe { raw::Bytes_Free(bytes) })?;
        Ok(value)
    };
    handles.into_iter().map(take).collect()
}

pub(crate) fn value(
    call: impl FnOnce(*mut *mut raw::DdpBytes) -> *mut raw::DdpError,
) -> Result<Vec<u8>> {
    Ok(values(1, call)?.remove(0))
}

/// `data` may be null if `count` is 0.
pub(crate) unsafe fn lent_slice<'a, T>(data: *const T, count: i64) -> &'a [T] {
    match count {
        0 => &[],
        _ => slice::from_raw_parts(data, count as usize),
    }
}

pub(crate) unsafe fn lent_text(text: *const c_char) -> String {
    CStr::from_ptr(text).to_string_lossy().into_owned()
}

pub(crate) fn c_text(text: impl AsRef<[u8]>) -> Result<CString> {
    CString::new(text.as_ref()).map_err(|_| {
        let shown = String::from_utf8_lossy(text.as_ref());
        Error::new(
            ErrorCode::InvalidArgument,
            format!("{shown:?} contains a NUL character"),
        )
    })
}

pub(crate) fn c_message(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap()
}

pub(crate) fn text_or_null(text: &Option<CString>) -> *const c_char {
    text.as_ref().map_or(ptr::null(), |text| text.as_ptr())
}

pub(crate) fn c_slice(value: &[u8]) -> raw::DdpSlice {
    raw::DdpSlice {
        data: value.as_ptr().cast(),
        size: number(value.len()),
    }
}

/// Saturates, so that the library refuses a huge number and does not take it for a negative one.
pub(crate) fn number(value: usize) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

pub(crate) fn numbers(values: &[usize]) -> Vec<i64> {
    values.iter().copied().map(number).collect()
}

pub(crate) fn struct_size<T>() -> i64 {
    number(std::mem::size_of::<T>())
}

/// Rounds up, because 0 means the default.
pub(crate) fn milliseconds(timeout: Option<Duration>) -> i64 {
    let whole = |timeout: Duration| timeout.as_nanos().div_ceil(1_000_000).max(1);
    timeout.map_or(0, |timeout| whole(timeout).try_into().unwrap_or(i64::MAX))
}

/// Carries the error or panic of the program's function past the library's frames.
#[derive(Default)]
pub(crate) struct Outcome {
    error: Option<Error>,
    panic: Option<Box<dyn Any + Send>>,
}

impl Outcome {
    /// Returns the library's form of the function's failure.
    pub fn run(&mut self, function: impl FnOnce() -> Result<()>) -> *mut raw::DdpError {
        let (code, message) = match panic::catch_unwind(AssertUnwindSafe(function)) {
            Ok(Ok(())) => return ptr::null_mut(),
            Ok(Err(error)) => {
                let error = self.error.insert(error);
                (error.code(), c_message(&error.to_string()))
            }
            Err(payload) => {
                self.panic = Some(payload);
                (ErrorCode::Callback, c_message("a callback panicked"))
            }
        };
        unsafe { raw::Error_New(code as i32, message.as_ptr()) }
    }

    /// Goes on panicking, or returns the function's own error in place of the library's copy.
    pub fn resume<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let own = self.error.take();
        if let Some(payload) = self.panic.take() {
            panic::resume_unwind(payload);
        }
        outcome.map_err(|error| {
            own.filter(|own| own.code() == error.code())
                .unwrap_or(error)
        })
    }
}
