use std::cell::RefCell;
use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::time::{Duration, Instant};

use crate::error::check;
use crate::support::{handle, milliseconds, result};
use crate::{raw, Group, Result};

/// Starts calls without waiting for them. See [`Group::scope`].
#[derive(Debug)]
pub struct Scope<'scope, 'env: 'scope> {
    group: &'env Group,
    /// The work whose outcome nobody has seen. Later work has a greater handle.
    pending: RefCell<BTreeSet<*mut raw::DdpWork>>,
    scope: PhantomData<&'scope mut &'scope ()>,
    env: PhantomData<&'env mut &'env ()>,
}

/// A call that has been started. If this is dropped, the scope waits for the call.
#[derive(Debug)]
pub struct Work<'scope> {
    handle: *mut raw::DdpWork,
    pending: &'scope RefCell<BTreeSet<*mut raw::DdpWork>>,
}

impl Group {
    /// Runs a function that may start calls, and returns once all of them have ended.
    ///
    /// Their tensors stay borrowed until then, as with [`std::thread::scope`], so not even
    /// forgetting a [`Work`] lets memory go early. The first error of work that nobody waited for
    /// is returned. If the function fails or panics, pending work gets a second, and then the group
    /// is aborted.
    ///
    /// ```compile_fail,E0499
    /// # fn f(group: &ddpffi::Group) -> ddpffi::Result<()> {
    /// let mut values = vec![1.0_f32];
    /// group.scope(|scope| {
    ///     std::mem::forget(scope.all_reduce(&mut values, ddpffi::Op::Sum)?);
    ///     values.push(2.0);
    ///     Ok(())
    /// })
    /// # }
    /// ```
    ///
    /// ```compile_fail,E0597
    /// # fn f(group: &ddpffi::Group) -> ddpffi::Result<()> {
    /// group.scope(|scope| {
    ///     let short_lived = vec![1.0_f32];
    ///     scope.send(&short_lived, 1, 0)?;
    ///     Ok(())
    /// })
    /// # }
    /// ```
    pub fn scope<'env, T>(
        &'env self,
        function: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        let (pending, scope, env) = (RefCell::default(), PhantomData, PhantomData);
        let scope = Scope {
            group: self,
            pending,
            scope,
            env,
        };
        let _cancel = Cancel(self, &scope.pending);
        let value = function(&scope)?;
        let next = || scope.pending.borrow().first().copied();
        while let Some(work) = next() {
            Work {
                handle: work,
                pending: &scope.pending,
            }
            .wait()?;
        }
        Ok(value)
    }
}

/// Ends whatever work is left when a scope is left early.
struct Cancel<'a>(&'a Group, &'a RefCell<BTreeSet<*mut raw::DdpWork>>);

impl Drop for Cancel<'_> {
    fn drop(&mut self) {
        let mut deadline = None;
        for handle in self.1.take() {
            let end = *deadline.get_or_insert_with(|| Instant::now() + Duration::from_secs(1));
            let work = Work {
                handle,
                pending: self.1,
            };
            while !work.is_completed() {
                let left = end.saturating_duration_since(Instant::now());
                if left.is_zero() {
                    let _ = self.0.abort();
                }
                let _ = work.wait_for(left.max(Duration::from_millis(10)));
            }
            // The function's own failure explains this work's.
            unsafe { raw::Error_Free(raw::Work_wait(handle, 0)) };
            unsafe { raw::Error_Free(raw::Work_Free(handle)) };
        }
    }
}

impl<'scope> Scope<'scope, '_> {
    pub(crate) fn start(
        &'scope self,
        call: impl FnOnce(*mut raw::DdpGroup, *mut *mut raw::DdpWork) -> *mut raw::DdpError,
    ) -> Result<Work<'scope>> {
        let handle = handle(|work| call(self.group.raw(), work))?;
        self.pending.borrow_mut().insert(handle);
        Ok(Work {
            handle,
            pending: &self.pending,
        })
    }
}

impl Work<'_> {
    /// Waits for the call to end, and returns its error.
    pub fn wait(self) -> Result<()> {
        self.finish(|| Ok(()))
    }

    /// Waits for a receive to end, and returns the sender.
    pub fn source(self) -> Result<usize> {
        self.finish(|| {
            Ok(result(|rank| unsafe { raw::Work_source_rank(self.handle, rank) })? as usize)
        })
    }

    fn finish<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = check(unsafe { raw::Work_wait(self.handle, 0) }).and_then(|()| read());
        // An interrupt check that was set through `raw` can end the wait before the work.
        if self.is_completed() {
            self.pending.borrow_mut().remove(&self.handle);
            unsafe { raw::Error_Free(raw::Work_Free(self.handle)) };
        }
        outcome
    }

    /// Waits for at most so long. Returns whether the call has ended, or its error.
    pub fn wait_for(&self, timeout: Duration) -> Result<bool> {
        let timeout = if timeout.is_zero() {
            0
        } else {
            milliseconds(Some(timeout))
        };
        Ok(result(|ended| unsafe { raw::Work_wait_for(self.handle, timeout, ended) })? != 0)
    }

    /// Whether the call has ended, well or badly.
    pub fn is_completed(&self) -> bool {
        // After a fork the handle is refused, and nothing runs the work.
        !matches!(
            result(|ended| unsafe { raw::Work_is_completed(self.handle, ended) }),
            Ok(0)
        )
    }
}
