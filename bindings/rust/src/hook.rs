use std::ffi::c_void;
use std::{ptr, slice};

use crate::support::{lent_slice, lent_text, result, Outcome};
use crate::{raw, BuiltinHook, Element, Error, ErrorCode, Group, Result};

type Function = dyn FnMut(&Group, &mut Bucket) -> Result<()> + Send;

/// How a reducer reduces gradients. All ranks choose alike.
pub enum Hook {
    /// One that the library has.
    Builtin(BuiltinHook),
    /// One of yours, from [`Hook::function`].
    Function(Box<Function>),
}

impl Hook {
    /// A function that reduces one bucket, with the reducer's group. What the bucket holds
    /// afterwards becomes the gradients.
    pub fn function(
        function: impl FnMut(&Group, &mut Bucket) -> Result<()> + Send + 'static,
    ) -> Self {
        Self::Function(Box::new(function))
    }
}

impl Default for Hook {
    fn default() -> Self {
        Self::Builtin(BuiltinHook::Allreduce)
    }
}

impl std::fmt::Debug for Hook {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Builtin(hook) => hook.fmt(formatter),
            Self::Function(_) => formatter.write_str("Function"),
        }
    }
}

/// What the library's callback works with.
pub(crate) struct HookState {
    pub hook: Hook,
    pub group: Option<Group>,
    pub outcome: Outcome,
}

pub(crate) unsafe extern "C" fn run_hook(
    state: *mut c_void,
    bucket: *mut raw::DdpGradBucket,
    _pending: *mut *mut raw::DdpWork,
) -> *mut raw::DdpError {
    let HookState {
        hook: Hook::Function(function),
        group: Some(group),
        outcome,
    } = &mut *state.cast()
    else {
        unreachable!("the hook is registered only for a function, and runs only on a group")
    };
    outcome.run(|| function(group, &mut Bucket(bucket)))
}

/// Some of this rank's gradients, undivided.
#[derive(Debug)]
pub struct Bucket(*mut raw::DdpGradBucket);

impl Bucket {
    /// The bucket's number, which is the same in every step.
    pub fn index(&self) -> Result<usize> {
        Ok(result(|index| unsafe { raw::GradBucket_index(self.0, index) })? as usize)
    }

    /// Whether this is the step's last bucket.
    pub fn is_last(&self) -> Result<bool> {
        Ok(result(|is_last| unsafe { raw::GradBucket_is_last(self.0, is_last) })? != 0)
    }

    /// All the gradients, end to end. It is an error if they are of another type.
    pub fn buffer<T: Element>(&mut self) -> Result<&mut [T]> {
        unsafe { values_of(result(|view| raw::GradBucket_buffer(self.0, view))?) }
    }

    /// The buffer's parts, each with its parameter's name.
    pub fn gradients<T: Element>(&mut self) -> Result<Vec<(String, &mut [T])>> {
        let part = |index| unsafe {
            let mut name = ptr::null();
            result(|view| raw::GradBucket_parameter(self.0, index, &mut name, view))?;
            let view = result(|view| raw::GradBucket_gradient(self.0, index, view))?;
            Ok((lent_text(name), values_of(view)?))
        };
        let count = result(|count| unsafe { raw::GradBucket_parameter_count(self.0, count) })?;
        (0..count).map(part).collect()
    }
}

/// The view must be of dense CPU memory that nothing else uses for `'a`.
unsafe fn values_of<'a, T: Element>(view: raw::DdpTensorView) -> Result<&'a mut [T]> {
    let memory = view.memory;
    if memory.dtype != T::DTYPE {
        let message = format!("this bucket's gradients are not {}", T::NAME);
        return Err(Error::new(ErrorCode::InvalidArgument, message));
    }
    Ok(
        match lent_slice(memory.shape, memory.ndim.into())
            .iter()
            .product::<i64>()
        {
            0 => &mut [],
            count => slice::from_raw_parts_mut(memory.data.cast(), count as usize),
        },
    )
}
