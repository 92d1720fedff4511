use std::ffi::c_void;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr;

use crate::error::check;
use crate::support::*;
use crate::{raw, Error, ErrorCode, Group, GroupOptions, Result, Store, TensorMut};

/// All that a job's steps change.
pub trait State {
    /// The tensors, with the same names, types and shapes in every call.
    fn tensors(&mut self) -> Vec<(&str, TensorMut<'_>)>;
}

/// How a [`Job`] is formed.
#[derive(Clone, Debug, Default)]
pub struct JobOptions<'a> {
    /// For each of the job's groups.
    pub group: GroupOptions,
    /// Without one, the launcher's variables give the store, the rank and the size.
    pub store: Option<&'a Store>,
    /// This process's rank, if there is a store.
    pub rank: usize,
    /// The number of ranks, if there is a store. With 0, the process joins a running job.
    pub size: usize,
    /// The step that the state is at. A later checkpoint takes its place.
    pub step: usize,
    /// With fewer ranks, the job waits for newcomers.
    pub min_size: usize,
    /// A folder to save the state in, and to resume from.
    pub checkpoint: Option<PathBuf>,
    /// In steps. The default is 1000.
    pub checkpoint_every: Option<usize>,
    /// Lines that must be equal on all ranks.
    pub settings: String,
}

/// What the library's callbacks work with.
struct Shared<S> {
    state: S,
    /// The addresses of the tensors that were last listed and are not empty, ascending.
    listed: Vec<usize>,
    outcome: Outcome,
}

/// Takes steps that change its state, and goes on when ranks are lost or join.
pub struct Job<S: State> {
    handle: Handle<raw::DdpJob>,
    /// A `Box` of ours, which the library also points to.
    shared: *mut Shared<S>,
}

unsafe impl<S: State + Send> Send for Job<S> {}

/// Asks a job to stop, from any thread.
#[derive(Debug)]
pub struct Stopper(Handle<raw::DdpJob>);

impl Stopper {
    /// Makes the job save as the present step ends, if it has a folder for that. That step then
    /// fails with [`ErrorCode::Interrupted`] on this rank, and the others go on.
    pub fn request_stop(&self) -> Result<()> {
        check(unsafe { raw::Job_request_stop(self.0 .0) })
    }
}

unsafe fn place_of(tensor: &raw::DdpTensor) -> Option<usize> {
    let is_empty = lent_slice(tensor.shape, tensor.ndim.into()).contains(&0);
    (!is_empty).then_some(tensor.data as usize)
}

// The state is listed anew for each use, since a step may move its memory. The library borrows that
// memory until it asks again or its call returns, and no code of the program's gets the state
// before.
unsafe extern "C" fn save<S: State>(
    shared: *mut c_void,
    saved: *mut raw::DdpJobState,
) -> *mut raw::DdpError {
    let Shared::<S> {
        state,
        listed,
        outcome,
    } = &mut *shared.cast();
    outcome.run(|| {
        listed.clear();
        for (name, tensor) in state.tensors() {
            // This is the library's own line for a fixed tensor, which other languages' ranks have.
            let (line, name) = (
                c_text(format!("{name} as {}", tensor.0.form()))?,
                c_text(name)?,
            );
            let named = raw::DdpNamedTensor {
                name: name.as_ptr(),
                tensor: tensor.0.describe(),
            };
            check(raw::JobState_add(saved, &named, 1))?;
            check(raw::JobState_describe(saved, line.as_ptr()))?;
            listed.extend(place_of(&named.tensor));
        }
        listed.sort_unstable();
        Ok(())
    })
}

// The values have been written over the listed tensors, unless a step has changed their forms.
unsafe extern "C" fn load<S: State>(
    shared: *mut c_void,
    loaded: *mut raw::DdpJobState,
) -> *mut raw::DdpError {
    let Shared::<S> {
        listed, outcome, ..
    } = &mut *shared.cast();
    outcome.run(|| {
        let mut places = Vec::new();
        for index in 0..result(|count| raw::JobState_count(loaded, count))? {
            let mut name = ptr::null();
            let memory = result(|view| raw::JobState_get(loaded, index, &mut name, view))?.memory;
            places.extend(place_of(&memory));
        }
        places.sort_unstable();
        if places != *listed {
            return Err(Error::new(
                ErrorCode::InvalidArgument,
                "a step has changed the names or shapes of the job's tensors",
            ));
        }
        Ok(())
    })
}

struct Function<F> {
    function: F,
    result: Vec<u8>,
    outcome: Outcome,
}

unsafe extern "C" fn run_function<F: FnMut() -> Result<Vec<u8>>>(
    data: *mut c_void,
    returned: *mut raw::DdpSlice,
) -> *mut raw::DdpError {
    let Function::<F> {
        function,
        result,
        outcome,
    } = &mut *data.cast();
    outcome.run(|| {
        *result = function()?;
        *returned = c_slice(result);
        Ok(())
    })
}

impl<S: State> Job<S> {
    /// Forms or joins a job, and returns once `state` holds the job's values.
    pub fn new(state: S, options: &JobOptions) -> Result<Self> {
        let (group, _backend) = options.group.convert()?;
        let folder = options
            .checkpoint
            .as_ref()
            .map(|path| c_text(path.as_os_str().as_bytes()))
            .transpose()?;
        let settings = c_text(&options.settings)?;
        let shared = Box::into_raw(Box::new(Shared {
            state,
            listed: Vec::new(),
            outcome: Outcome::default(),
        }));
        let mut job = Self {
            handle: Handle(ptr::null_mut()),
            shared,
        };
        let given = raw::DdpJobOptions {
            struct_size: struct_size::<raw::DdpJobOptions>(),
            group: &group,
            store: options.store.map_or(ptr::null_mut(), Store::raw),
            rank: number(options.rank),
            size: number(options.size),
            step: number(options.step),
            min_size: number(options.min_size),
            checkpoint: text_or_null(&folder),
            checkpoint_every: options.checkpoint_every.map_or(0, number),
            settings: settings.as_ptr(),
            save: Some(save::<S>),
            load: Some(load::<S>),
            user_data: shared.cast(),
            ..Default::default()
        };
        let created = check(unsafe { raw::Job_New(ptr::null(), 0, &given, &mut job.handle.0) });
        job.resume(created)?;
        Ok(job)
    }

    fn resume<T>(&mut self, outcome: Result<T>) -> Result<T> {
        unsafe { &mut (*self.shared).outcome }.resume(outcome)
    }

    /// The state as of the last finished step.
    pub fn state(&self) -> &S {
        unsafe { &(*self.shared).state }
    }

    /// How many steps are finished.
    pub fn steps(&self) -> Result<usize> {
        Ok(result(|steps| unsafe { raw::Job_step(self.handle.0, steps) })? as usize)
    }

    /// Lends the present group.
    pub fn with_group<T>(&self, function: impl FnOnce(&Group) -> Result<T>) -> Result<T> {
        function(&Group::lent(handle(|group| unsafe {
            raw::Job_group(self.handle.0, group)
        })?)?)
    }

    /// Runs one attempt at the next step, which is applied whole or not at all. The function gets
    /// the state, the group and the step's number.
    ///
    /// If a rank is lost, the others regroup and this succeeds, perhaps with the step undone: loop
    /// on [`steps`](Self::steps). Any other error of the function undoes the step, and is returned.
    pub fn step(
        &mut self,
        function: impl FnOnce(&mut S, &Group, usize) -> Result<()>,
    ) -> Result<()> {
        self.resume(check(unsafe { raw::Job_begin_step(self.handle.0) }))?;
        let (mut outcome, state) = (Outcome::default(), unsafe { &mut (*self.shared).state });
        let failure =
            outcome.run(|| self.with_group(|group| function(state, group, self.steps()?)));
        let ended = self.resume(check(unsafe { raw::Job_end_step(self.handle.0, failure) }));
        outcome.resume(ended)
    }

    /// Every rank calls this. One runs the function, and all get its result or its error. If that
    /// rank is lost, another runs it again.
    pub fn on_one_rank(
        &mut self,
        mut function: impl FnMut(&S) -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        fn call<F: FnMut() -> Result<Vec<u8>>>(
            job: *mut raw::DdpJob,
            function: F,
        ) -> Result<Vec<u8>> {
            let mut data = Function {
                function,
                result: Vec::new(),
                outcome: Outcome::default(),
            };
            let place = ptr::addr_of_mut!(data).cast();
            let got = value(|got| unsafe {
                raw::Job_on_one_rank(job, Some(run_function::<F>), place, got)
            });
            data.outcome.resume(got)
        }
        let got = call(self.handle.0, || function(self.state()));
        self.resume(got)
    }

    /// Returns an object through which any thread can ask this job to stop.
    pub fn stopper(&self) -> Stopper {
        Stopper(Handle(self.handle.0))
    }
}

impl<S: State> Drop for Job<S> {
    fn drop(&mut self) {
        unsafe {
            raw::Error_Free(raw::Job_Free(self.handle.0));
            drop(Box::from_raw(self.shared));
        }
    }
}
