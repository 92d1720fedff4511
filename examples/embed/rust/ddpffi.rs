//! Collectives on slices of floats, and a reducer of gradients.

use std::ffi::{c_void, CStr, CString};
use std::os::raw::c_char;
use std::{fmt, ptr};

/// The part of ddpffi.h that is used here.
mod sys {
    use super::{c_char, c_void};

    pub const FLOAT32: i32 = 0x12002;

    #[repr(C)]
    pub struct Error([u8; 0]);
    #[repr(C)]
    pub struct Group([u8; 0]);
    #[repr(C)]
    pub struct Reducer([u8; 0]);

    #[repr(C)]
    pub struct Tensor {
        pub kind: i32,
        pub flags: i32,
        pub data: *mut c_void,
        pub dtype: i32,
        pub ndim: i32,
        pub shape: *const i64,
        pub strides: *const i64,
        pub device_type: i32,
        pub device_id: i32,
    }

    #[repr(C)]
    pub struct NamedTensor {
        pub name: *const c_char,
        pub tensor: Tensor,
    }

    /// A struct may stop short of the library's: the rest takes its defaults.
    #[repr(C)]
    pub struct GroupOptions {
        pub struct_size: i64,
        pub timeout_ms: i64,
        pub backend: *const c_char,
    }

    #[link(name = "ddpffi")]
    extern "C" {
        pub fn Error_code(error: *const Error) -> i32;
        pub fn Error_message(error: *const Error) -> *const c_char;
        pub fn Error_Free(error: *mut Error);
        pub fn PG_NewFromEnv(options: *const GroupOptions, group: *mut *mut Group) -> *mut Error;
        pub fn PG_FreeInFinalizer(group: *mut Group) -> *mut Error;
        pub fn PG_rank(group: *mut Group, rank: *mut i64) -> *mut Error;
        pub fn PG_size(group: *mut Group, size: *mut i64) -> *mut Error;
        pub fn PG_backend(group: *mut Group, backend: *mut *const c_char) -> *mut Error;
        pub fn PG_allreduce(
            group: *mut Group,
            tensors: *const Tensor,
            count: i64,
            op: i32,
            options: *const c_void,
            work: *mut *mut c_void,
        ) -> *mut Error;
        pub fn PG_broadcast(
            group: *mut Group,
            tensors: *const Tensor,
            count: i64,
            root: i64,
            options: *const c_void,
            work: *mut *mut c_void,
        ) -> *mut Error;
        pub fn DDP_New(
            group: *mut Group,
            parameters: *const NamedTensor,
            parameter_count: i64,
            buffers: *const NamedTensor,
            buffer_count: i64,
            options: *const c_void,
            reducer: *mut *mut Reducer,
        ) -> *mut Error;
        pub fn DDP_Free(reducer: *mut Reducer) -> *mut Error;
        pub fn DDP_set_gradient(
            reducer: *mut Reducer,
            name: *const c_char,
            gradient: *const Tensor,
        ) -> *mut Error;
        pub fn DDP_mark_ready(reducer: *mut Reducer, name: *const c_char) -> *mut Error;
        pub fn DDP_sync(reducer: *mut Reducer) -> *mut Error;
    }
}

/// A failure that the library reported. `code` is a DdpErrorCode.
#[derive(Debug)]
pub struct Error {
    pub code: i32,
    pub message: String,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "ddpffi error {}: {}", self.code, self.message)
    }
}

impl std::error::Error for Error {}

pub type Result<T> = std::result::Result<T, Error>;

fn check(handle: *mut sys::Error) -> Result<()> {
    if handle.is_null() {
        return Ok(());
    }
    // SAFETY: the library checks handles, and the message is copied before it is freed.
    unsafe {
        let code = sys::Error_code(handle);
        let text = CStr::from_ptr(sys::Error_message(handle));
        let message = text.to_string_lossy().into_owned();
        sys::Error_Free(handle);
        Err(Error { code, message })
    }
}

fn c_text(text: &str) -> Result<CString> {
    CString::new(text).map_err(|error| Error {
        code: 1,
        message: error.to_string(),
    })
}

fn describe(values: &mut [f32], count: &i64) -> sys::Tensor {
    sys::Tensor {
        kind: 0,
        flags: 0,
        data: values.as_mut_ptr().cast(),
        dtype: sys::FLOAT32,
        ndim: 1,
        shape: count,
        strides: ptr::null(),
        device_type: 0,
        device_id: 0,
    }
}

/// One rank's end of a process group. Dropping it leaves the group.
pub struct Group(*mut sys::Group);

// SAFETY: any handle works from any thread.
unsafe impl Send for Group {}
unsafe impl Sync for Group {}

// SAFETY, throughout: every call blocks, so the library is done with each pointer when it returns.
impl Group {
    /// Joins the job that a launcher started this process in.
    pub fn from_env(backend: &str) -> Result<Group> {
        let backend = c_text(backend)?;
        let options = sys::GroupOptions {
            struct_size: std::mem::size_of::<sys::GroupOptions>() as i64,
            timeout_ms: 0,
            backend: backend.as_ptr(),
        };
        let mut handle = ptr::null_mut();
        check(unsafe { sys::PG_NewFromEnv(&options, &mut handle) })?;
        Ok(Group(handle))
    }

    pub fn rank(&self) -> Result<usize> {
        let mut rank = 0;
        check(unsafe { sys::PG_rank(self.0, &mut rank) })?;
        Ok(rank as usize)
    }

    pub fn size(&self) -> Result<usize> {
        let mut size = 0;
        check(unsafe { sys::PG_size(self.0, &mut size) })?;
        Ok(size as usize)
    }

    pub fn backend(&self) -> Result<String> {
        let mut name = ptr::null();
        check(unsafe { sys::PG_backend(self.0, &mut name) })?;
        Ok(unsafe { CStr::from_ptr(name) }.to_string_lossy().into())
    }

    /// Replaces the values with their mean over all ranks.
    pub fn average(&self, values: &mut [f32]) -> Result<()> {
        const AVG: i32 = 1;
        let count = values.len() as i64;
        let tensor = describe(values, &count);
        check(unsafe { sys::PG_allreduce(self.0, &tensor, 1, AVG, ptr::null(), ptr::null_mut()) })
    }

    /// Replaces the values with the root's.
    pub fn broadcast(&self, values: &mut [f32], root: usize) -> Result<()> {
        let (count, root) = (values.len() as i64, root as i64);
        let tensor = describe(values, &count);
        check(unsafe { sys::PG_broadcast(self.0, &tensor, 1, root, ptr::null(), ptr::null_mut()) })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // There is no way to pass an error on, so the library reports any lost work.
        let _ = check(unsafe { sys::PG_FreeInFinalizer(self.0) });
    }
}

struct Parameter {
    name: CString,
    count: i64,
    value: Vec<f32>,
    gradient: Vec<f32>,
}

/// Owns a model's parameters and their gradients, and averages those across a group.
pub struct Reducer {
    handle: *mut sys::Reducer,
    parameters: Vec<Parameter>,
}

// SAFETY, throughout: the vectors never grow and outlive the handle, and the library touches them
// only during calls, which take `&mut self`.
impl Reducer {
    /// Every rank calls, and gets rank 0's values. The gradients start as zeros.
    pub fn new(group: &Group, values: Vec<(&str, Vec<f32>)>) -> Result<Reducer> {
        let mut parameters = Vec::new();
        for (name, value) in values {
            parameters.push(Parameter {
                name: c_text(name)?,
                count: value.len() as i64,
                gradient: vec![0.0; value.len()],
                value,
            });
        }
        let named = Vec::from_iter(parameters.iter_mut().map(|each| sys::NamedTensor {
            name: each.name.as_ptr(),
            tensor: describe(&mut each.value, &each.count),
        }));
        let (first, count, mut handle) = (named.as_ptr(), named.len() as i64, ptr::null_mut());
        let (no_buffers, defaults) = (ptr::null(), ptr::null());
        check(unsafe {
            sys::DDP_New(group.0, first, count, no_buffers, 0, defaults, &mut handle)
        })?;
        let mut reducer = Reducer { handle, parameters };
        for each in &mut reducer.parameters {
            let gradient = describe(&mut each.gradient, &each.count);
            check(unsafe { sys::DDP_set_gradient(handle, each.name.as_ptr(), &gradient) })?;
        }
        Ok(reducer)
    }

    pub fn value(&self, index: usize) -> &[f32] {
        &self.parameters[index].value
    }

    /// A parameter's value and its gradient.
    pub fn parts(&mut self, index: usize) -> (&mut [f32], &mut [f32]) {
        let parameter = &mut self.parameters[index];
        (&mut parameter.value, &mut parameter.gradient)
    }

    /// Says that these parameters' gradients are finished.
    pub fn mark_ready(&mut self, indices: &[usize]) -> Result<()> {
        indices.iter().try_for_each(|&index| {
            check(unsafe { sys::DDP_mark_ready(self.handle, self.parameters[index].name.as_ptr()) })
        })
    }

    /// Replaces each gradient by its mean over the ranks.
    pub fn sync(&mut self) -> Result<()> {
        check(unsafe { sys::DDP_sync(self.handle) })
    }
}

impl Drop for Reducer {
    fn drop(&mut self) {
        let _ = check(unsafe { sys::DDP_Free(self.handle) });
    }
}
