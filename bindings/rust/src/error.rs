use std::{fmt, io};

use crate::raw;
use crate::support::lent_text;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of an [`Error`], with its number in `ddpffi.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum ErrorCode {
    /// This rank refused an argument.
    InvalidArgument = raw::DDP_ERROR_INVALID_ARGUMENT,
    /// The object was closed, or inherited through a fork.
    Closed = raw::DDP_ERROR_CLOSED,
    /// Not possible in this build, on this backend or for this dtype.
    Unsupported = raw::DDP_ERROR_UNSUPPORTED,
    /// The ranks made different calls. Nothing was written, and the group still works.
    Mismatch = raw::DDP_ERROR_MISMATCH,
    /// A wait ran out.
    Timeout = raw::DDP_ERROR_TIMEOUT,
    /// A rank or the store's server died, left or is unreachable.
    PeerLost = raw::DDP_ERROR_PEER_LOST,
    /// The call was asked to stop.
    Interrupted = raw::DDP_ERROR_INTERRUPTED,
    /// Some rank aborted the group.
    Aborted = raw::DDP_ERROR_ABORTED,
    /// The operating system refused something.
    System = raw::DDP_ERROR_SYSTEM,
    /// A function of the program's failed.
    Callback = raw::DDP_ERROR_CALLBACK,
    /// Anything else.
    Internal = raw::DDP_ERROR_INTERNAL,
}

impl ErrorCode {
    fn from_number(number: i32) -> Self {
        use ErrorCode::*;
        let known = [
            InvalidArgument,
            Closed,
            Unsupported,
            Mismatch,
            Timeout,
            PeerLost,
            Interrupted,
            Aborted,
            System,
            Callback,
        ];
        known
            .into_iter()
            .find(|&code| code as i32 == number)
            .unwrap_or(Internal)
    }
}

type Source = Box<dyn std::error::Error + Send + Sync>;

/// A failure of a call.
#[derive(Debug)]
pub struct Error {
    code: ErrorCode,
    message: String,
    ranks: Vec<usize>,
    operation: String,
    is_bystander: bool,
    source: Option<Source>,
}

impl Error {
    pub(crate) fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        let (message, ranks, operation) = (message.into(), Vec::new(), String::new());
        Self {
            code,
            message,
            ranks,
            operation,
            is_bystander: false,
            source: None,
        }
    }

    /// Wraps an error of the program's, for a hook or a job's function to return.
    pub fn callback(source: impl Into<Source>) -> Self {
        let source = source.into();
        let error = Self::new(ErrorCode::Callback, source.to_string());
        Self {
            source: Some(source),
            ..error
        }
    }

    /// The kind of failure.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    /// The ranks at fault, ascending.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// The call in which the error arose, or an empty string.
    pub fn operation(&self) -> &str {
        &self.operation
    }

    /// Whether this rank only suffers from another's fault.
    pub fn is_bystander(&self) -> bool {
        self.is_bystander
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

/// Converts and frees the library's error.
pub(crate) fn check(handle: *mut raw::DdpError) -> Result<()> {
    if handle.is_null() {
        return Ok(());
    }
    // SAFETY: these functions check the handle.
    unsafe {
        let errno = raw::Error_errno(handle);
        let rank = |index| raw::Error_rank(handle, index) as usize;
        let error = Error {
            code: ErrorCode::from_number(raw::Error_code(handle)),
            message: lent_text(raw::Error_message(handle)),
            ranks: (0..raw::Error_rank_count(handle)).map(rank).collect(),
            operation: lent_text(raw::Error_operation(handle)),
            is_bystander: raw::Error_is_bystander(handle) != 0,
            source: (errno != 0).then(|| io::Error::from_raw_os_error(errno).into()),
        };
        raw::Error_Free(handle);
        Err(error)
    }
}
