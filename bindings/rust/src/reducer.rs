use std::any::Any;
use std::ffi::CString;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};
use std::ptr;

use crate::error::check;
use crate::hook::{run_hook, HookState};
use crate::support::{c_text, handle, number, result, struct_size, Handle};
use crate::tensor::Memory;
use crate::{raw, Element, Error, ErrorCode, Group, Hook, Result, State, TensorMut};

/// What a sync does if the ranks' parameters differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(i32)]
pub enum Divergence {
    /// `Raise`, except under the no-op hook.
    #[default]
    Default = raw::DDP_DIVERGENCE_DEFAULT,
    /// It writes one warning.
    Warn = raw::DDP_DIVERGENCE_WARN,
    /// It fails with [`ErrorCode::Mismatch`].
    Raise = raw::DDP_DIVERGENCE_RAISE,
    /// It goes on.
    Ignore = raw::DDP_DIVERGENCE_IGNORE,
}

/// How a [`Reducer`] works.
#[derive(Debug, Default)]
pub struct ReducerOptions {
    /// The default takes the mean.
    pub hook: Hook,
    /// The default is 25 MiB.
    pub bucket_cap_bytes: Option<usize>,
    /// Leaves buffers alone after [`Reducer::attach`].
    pub skip_buffer_broadcast: bool,
    /// Trusts that all ranks start with the same values.
    pub skip_init_broadcast: bool,
    /// What a sync does if the ranks' parameters differ.
    pub on_divergence: Divergence,
}

/// Stands for a parameter or buffer of one reducer. Another reducer panics, or takes it for one of
/// its own.
#[derive(Clone, Copy, Debug)]
pub struct Key<T>(usize, PhantomData<T>);

/// A `Vec` of any element, which never grows.
trait Values: Send {
    fn any(&self) -> &dyn Any;
    fn any_mut(&mut self) -> &mut dyn Any;
    fn tensor(&mut self, shape: &[usize]) -> TensorMut<'_>;
}

impl<T: Element> Values for Vec<T> {
    fn any(&self) -> &dyn Any {
        self
    }

    fn any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn tensor(&mut self, shape: &[usize]) -> TensorMut<'_> {
        TensorMut::new(self, shape)
    }
}

struct Entry {
    name: CString,
    shape: Vec<usize>,
    value: Box<dyn Values>,
    /// A buffer has none.
    gradient: Option<Box<dyn Values>>,
}

const FOREIGN_KEY: &str = "this key is another reducer's";
const NO_GRADIENT: &str = "a buffer has no gradient";

/// Owns a model's parameters and gradients, and averages the gradients across a group.
///
/// Index it with a [`Key`] for the values.
pub struct Reducer {
    /// Null before `attach`.
    handle: Handle<raw::DdpReducer>,
    entries: Vec<Entry>,
    options: raw::DdpReducerOptions,
    /// A `Box` of ours, which the library's callback also points to.
    state: *mut HookState,
}

// SAFETY: the options point to nothing, and the state is `Send`.
unsafe impl Send for Reducer {}

impl Reducer {
    /// A reducer with no parameters yet. It sends nothing.
    pub fn new(options: ReducerOptions) -> Self {
        let given = raw::DdpReducerOptions {
            struct_size: struct_size::<raw::DdpReducerOptions>(),
            bucket_cap_bytes: options.bucket_cap_bytes.map_or(0, number),
            skip_buffer_broadcast: options.skip_buffer_broadcast.into(),
            skip_init_broadcast: options.skip_init_broadcast.into(),
            on_divergence: options.on_divergence as i32,
            ..Default::default()
        };
        let state = HookState {
            hook: options.hook,
            group: None,
            outcome: Default::default(),
        };
        let state = Box::into_raw(Box::new(state));
        Self {
            handle: Handle(ptr::null_mut()),
            entries: Vec::new(),
            options: given,
            state,
        }
    }

    /// Adds a parameter, whose gradient starts as zeros.
    ///
    /// # Panics
    ///
    /// If the shape has another number of elements.
    pub fn add_parameter<T: Element>(
        &mut self,
        name: &str,
        values: Vec<T>,
        shape: &[usize],
    ) -> Result<Key<T>> {
        let gradient = vec![T::default(); values.len()];
        let key = self.add_buffer(name, values, shape)?;
        self.entries[key.0].gradient = Some(Box::new(gradient));
        Ok(key)
    }

    /// Adds a tensor with no gradient, which each sync copies from rank 0. It panics as
    /// [`add_parameter`](Self::add_parameter) does.
    pub fn add_buffer<T: Element>(
        &mut self,
        name: &str,
        mut values: Vec<T>,
        shape: &[usize],
    ) -> Result<Key<T>> {
        if !self.handle.0.is_null() {
            let message = format!("{name:?} cannot be added after attach");
            return Err(Error::new(ErrorCode::InvalidArgument, message));
        }
        values.tensor(shape);
        let (name, shape) = (c_text(name)?, shape.to_vec());
        self.entries.push(Entry {
            name,
            shape,
            value: Box::new(values),
            gradient: None,
        });
        Ok(Key(self.entries.len() - 1, PhantomData))
    }

    /// A parameter's values and its gradient. It panics for a buffer.
    pub fn value_and_gradient<T: Element>(&mut self, key: Key<T>) -> (&mut [T], &mut [T]) {
        let Entry {
            value, gradient, ..
        } = &mut self.entries[key.0];
        let [value, gradient] = [value, gradient.as_mut().expect(NO_GRADIENT)].map(|values| {
            values
                .any_mut()
                .downcast_mut::<Vec<T>>()
                .expect(FOREIGN_KEY)
        });
        (value, gradient)
    }

    /// A parameter's gradient. It panics for a buffer.
    pub fn gradient<T: Element>(&mut self, key: Key<T>) -> &mut [T] {
        self.value_and_gradient(key).1
    }

    /// A collective that compares the ranks' models, gives all of them rank 0's values, and makes
    /// later syncs use this group. It does nothing if they already do, so an elastic job can call
    /// it in every step.
    pub fn attach(&mut self, group: &Group) -> Result<()> {
        if self
            .state()
            .group
            .as_ref()
            .is_some_and(|present| present.raw() == group.raw())
        {
            return Ok(());
        }
        if self.handle.0.is_null() {
            self.create(group)?;
        } else {
            check(unsafe { raw::DDP_set_group(self.handle.0, group.raw()) })?;
        }
        self.state().group = Some(Group::lent(group.raw())?);
        Ok(())
    }

    fn state(&mut self) -> &mut HookState {
        unsafe { &mut *self.state }
    }

    fn create(&mut self, group: &Group) -> Result<()> {
        let values: Vec<Memory> = self
            .entries
            .iter_mut()
            .map(|entry| entry.value.tensor(&entry.shape).0)
            .collect();
        let [parameters, buffers] = [true, false].map(|has_gradient| {
            let chosen = self
                .entries
                .iter()
                .zip(&values)
                .filter(|(entry, _)| entry.gradient.is_some() == has_gradient);
            Vec::from_iter(chosen.map(|(entry, value)| raw::DdpNamedTensor {
                name: entry.name.as_ptr(),
                tensor: value.describe(),
            }))
        });
        let counts = (number(parameters.len()), number(buffers.len()));
        // SAFETY: the memory stays in place until the handle is freed. The library touches it only
        // during calls, which all borrow `self` mutably.
        let reducer = handle(|reducer| unsafe {
            raw::DDP_New(
                group.raw(),
                parameters.as_ptr(),
                counts.0,
                buffers.as_ptr(),
                counts.1,
                &self.options,
                reducer,
            )
        })?;
        let prepared = group.or_refuse(self.prepare(reducer));
        match prepared {
            Ok(()) => self.handle.0 = reducer,
            Err(_) => unsafe { raw::Error_Free(raw::DDP_Free(reducer)) },
        }
        prepared
    }

    fn prepare(&mut self, reducer: *mut raw::DdpReducer) -> Result<()> {
        for Entry {
            name,
            shape,
            gradient,
            ..
        } in &mut self.entries
        {
            if let Some(gradient) = gradient {
                check(unsafe {
                    raw::DDP_set_gradient(
                        reducer,
                        name.as_ptr(),
                        &gradient.tensor(shape).0.describe(),
                    )
                })?;
            }
        }
        check(match self.state().hook {
            Hook::Builtin(hook) => unsafe {
                raw::DDP_register_builtin_comm_hook(reducer, hook as i32)
            },
            Hook::Function(_) => unsafe {
                raw::DDP_register_comm_hook(reducer, Some(run_hook), self.state.cast(), None)
            },
        })
    }

    fn call(
        &mut self,
        call: impl FnOnce(*mut raw::DdpReducer) -> *mut raw::DdpError,
    ) -> Result<()> {
        if self.handle.0.is_null() {
            return Err(Error::new(
                ErrorCode::InvalidArgument,
                "the reducer has no group: call attach first",
            ));
        }
        let outcome = check(call(self.handle.0));
        self.state().outcome.resume(outcome)
    }

    /// Says that a gradient is finished, so that sending it may start.
    pub fn mark_ready<T>(&mut self, key: Key<T>) -> Result<()> {
        let name = self.entries[key.0].name.as_ptr();
        self.call(|reducer| unsafe { raw::DDP_mark_ready(reducer, name) })
    }

    /// Replaces each gradient by its mean over the ranks. One that is not marked counts as zeros,
    /// and is left alone if no rank has marked it.
    pub fn sync(&mut self) -> Result<()> {
        self.call(|reducer| unsafe { raw::DDP_sync(reducer) })
    }

    /// Whether the gradient is marked, or the last sync wrote to it.
    pub fn has_gradient<T>(&mut self, key: Key<T>) -> Result<bool> {
        let (name, mut has) = (self.entries[key.0].name.as_ptr(), 0);
        self.call(|reducer| unsafe { raw::DDP_has_gradient(reducer, name, &mut has) })?;
        Ok(has != 0)
    }

    /// With `false`, marks send nothing, as suits gradients that will be added to.
    pub fn set_sync_enabled(&mut self, enabled: bool) -> Result<()> {
        self.call(|reducer| unsafe { raw::DDP_set_sync_enabled(reducer, enabled.into()) })
    }

    /// Makes later syncs compute a weighted mean, in which this rank has this weight.
    pub fn set_weight(&mut self, weight: f64) -> Result<()> {
        self.call(|reducer| unsafe { raw::DDP_set_weight(reducer, weight) })
    }

    /// Every rank calls this when it runs out of input. It adds zeros to the others' syncs, which
    /// divide by all ranks, or with `divide_by_active` by those still training. Then all take the
    /// parameters of the last rank to join. It returns that rank, unless all had synced equally
    /// often.
    pub fn join(&mut self, divide_by_active: bool) -> Result<Option<usize>> {
        self.call(|reducer| unsafe { raw::DDP_join(reducer, divide_by_active.into()) })?;
        Ok(
            result(|rank| unsafe { raw::DDP_last_to_join(self.handle.0, rank) })?
                .try_into()
                .ok(),
        )
    }
}

impl<T: Element> Index<Key<T>> for Reducer {
    type Output = [T];

    fn index(&self, key: Key<T>) -> &[T] {
        self.entries[key.0]
            .value
            .any()
            .downcast_ref::<Vec<T>>()
            .expect(FOREIGN_KEY)
    }
}

impl<T: Element> IndexMut<Key<T>> for Reducer {
    fn index_mut(&mut self, key: Key<T>) -> &mut [T] {
        self.entries[key.0]
            .value
            .any_mut()
            .downcast_mut::<Vec<T>>()
            .expect(FOREIGN_KEY)
    }
}

/// The parameters and buffers.
impl State for Reducer {
    fn tensors(&mut self) -> Vec<(&str, TensorMut<'_>)> {
        let entries = self.entries.iter_mut();
        entries
            .map(|entry| {
                (
                    entry.name.to_str().unwrap(),
                    entry.value.tensor(&entry.shape),
                )
            })
            .collect()
    }
}

impl Drop for Reducer {
    fn drop(&mut self) {
        unsafe {
            raw::Error_Free(raw::DDP_Free(self.handle.0));
            drop(Box::from_raw(self.state));
        }
    }
}
