//! What the conformance suite cannot say: borrows, drops and panics.

use std::error::Error as _;
use std::panic::{catch_unwind, AssertUnwindSafe};
use std::time::Duration;
use std::{io, mem, thread};

use ddpffi::*;

fn groups<const N: usize>() -> [Group; N] {
    let store = &Store::hash(&Default::default()).unwrap();
    let options = &GroupOptions {
        timeout: Some(Duration::from_secs(20)),
        ..Default::default()
    };
    thread::scope(|threads| {
        let start = |rank| threads.spawn(move || Group::new(store, rank, N, options).unwrap());
        std::array::from_fn(start).map(|thread| thread.join().unwrap())
    })
}

fn code_of<T>(outcome: Result<T>) -> Option<ErrorCode> {
    outcome.err().map(|error| error.code())
}

#[test]
fn the_library_is_at_least_as_new_as_the_raw_layer() {
    assert!(abi_version() >= raw::DDP_ABI_VERSION);
}

#[test]
#[allow(clippy::forget_non_drop)] // This must hold even if `Work` gets a `Drop`.
fn a_scope_waits_for_forgotten_work() {
    let ([a, b], mut values) = (groups(), [1_usize]);
    thread::scope(|threads| {
        a.scope(|scope| {
            let work = scope.all_reduce(&mut values, Op::Sum)?;
            assert!(!work.wait_for(Duration::from_millis(10))?);
            mem::forget(work);
            threads.spawn(|| {
                thread::sleep(Duration::from_millis(50));
                b.all_reduce(&mut [2_u64], Op::Sum).unwrap()
            });
            Ok(())
        })
        .unwrap();
        assert_eq!(values, [3]);
    });
}

#[test]
fn a_scope_returns_the_error_of_work_that_nobody_waited_for() {
    let ([a, b], mut values) = (groups(), [0_u8]);
    let outcome = a.scope(|scope| {
        scope.broadcast(&mut values, 0)?;
        assert_eq!(code_of(b.barrier()), Some(ErrorCode::Mismatch));
        Ok(())
    });
    assert_eq!(code_of(outcome), Some(ErrorCode::Mismatch));
    assert!(!a.has_failed().unwrap());
}

#[test]
fn a_panic_in_a_scope_ends_its_work_before_the_memory_goes() {
    let ([a, b], mut values) = (groups(), vec![0_u8; 8]);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        a.scope::<()>(|scope| {
            scope.recv(&mut values, None, 0)?;
            panic!("on purpose")
        })
    }));
    assert!(outcome.is_err());
    assert_eq!(code_of(b.barrier()), Some(ErrorCode::Aborted));
}

#[test]
fn dropping_a_group_leaves_it() {
    let [a, b] = groups();
    drop(a);
    let error = b.barrier().unwrap_err();
    assert_eq!(
        (error.code(), error.ranks(), error.is_bystander()),
        (ErrorCode::PeerLost, &[0][..], true)
    );
}

#[test]
fn invalid_arguments_are_refused() {
    let [group] = groups();
    assert_eq!(
        code_of(group.recv(&mut [0], Some(usize::MAX), 0)),
        Some(ErrorCode::InvalidArgument)
    );
    assert_eq!(
        code_of(Store::file("a\0b", None, &Default::default())),
        Some(ErrorCode::InvalidArgument)
    );
    let error = Store::file("/absent/file", None, &Default::default()).unwrap_err();
    assert_eq!(
        error
            .source()
            .unwrap()
            .downcast_ref::<io::Error>()
            .unwrap()
            .kind(),
        io::ErrorKind::NotFound
    );
    for shape in [&[3][..], &[1 << 63, 2, 2]] {
        assert!(catch_unwind(|| Tensor::new(&[0_u8; 0], shape)).is_err());
    }
}

fn sync_with(hook: Hook) -> Result<Vec<f32>> {
    let ([group], mut reducer) = (
        groups(),
        Reducer::new(ReducerOptions {
            hook,
            ..Default::default()
        }),
    );
    let key = reducer.add_parameter("w", vec![0.0_f32; 2], &[2])?;
    assert_eq!(code_of(reducer.sync()), Some(ErrorCode::InvalidArgument));
    reducer.attach(&group)?;
    assert_eq!(
        code_of(reducer.add_buffer("late", vec![0], &[1])),
        Some(ErrorCode::InvalidArgument)
    );
    let mut moved = Box::new(reducer);
    moved.gradient(key).fill(2.0);
    moved.mark_ready(key)?;
    moved.sync()?;
    Ok(moved.gradient(key).to_vec())
}

#[test]
fn a_hook_borrows_its_bucket_and_fails_as_itself() {
    let scale = Hook::function(|_, bucket| {
        assert_eq!(
            code_of(bucket.buffer::<f64>()),
            Some(ErrorCode::InvalidArgument)
        );
        assert!(bucket.is_last()? && bucket.index()? == 0);
        for (name, gradient) in bucket.gradients::<f32>()? {
            assert_eq!(name, "w");
            gradient[1] *= 3.0;
        }
        Ok(())
    });
    assert_eq!(sync_with(scale).unwrap(), [2.0, 6.0]);
    let error =
        sync_with(Hook::function(|_, _| Err(Error::callback(std::fmt::Error)))).unwrap_err();
    assert!(error.source().unwrap().is::<std::fmt::Error>());
    let payload = catch_unwind(|| sync_with(Hook::function(|_, _| std::panic::panic_any(7))));
    assert_eq!(payload.unwrap_err().downcast_ref(), Some(&7));
}

struct Counts(Vec<i32>);

impl State for Counts {
    fn tensors(&mut self) -> Vec<(&str, TensorMut<'_>)> {
        vec![("counts", (&mut self.0).into())]
    }
}

#[test]
fn a_step_is_undone_even_if_it_has_moved_the_state() {
    let store = Store::hash(&Default::default()).unwrap();
    let options = JobOptions {
        store: Some(&store),
        size: 1,
        ..Default::default()
    };
    let mut job = Job::new(Counts(vec![1]), &options).unwrap();
    let mut replace = |counts: Vec<i32>, outcome: Result<()>| {
        let ended = job.step(|state, _, _| {
            state.0 = counts;
            outcome
        });
        (code_of(ended), job.state().0.clone())
    };
    assert_eq!(replace(vec![2], Ok(())), (None, vec![2]));
    assert_eq!(
        replace(vec![3], Err(Error::callback("no"))),
        (Some(ErrorCode::Callback), vec![2])
    );
    assert_eq!(
        replace(vec![4, 5], Err(Error::callback("no"))).0,
        Some(ErrorCode::InvalidArgument)
    );
}
