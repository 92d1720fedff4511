use std::ptr::{null, null_mut};

use crate::error::check;
use crate::support::{number, numbers, result, struct_size};
use crate::tensor::List;
use crate::{raw, Group, Result, Scope, Tensor, TensorMut, Work};

/// How the ranks' values are combined. Integers wrap around.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Op {
    /// The sum.
    Sum,
    /// The mean, which for integers is rounded toward zero.
    Avg,
    /// The product.
    Product,
    /// The least value, or NaN if any is NaN.
    Min,
    /// The greatest value, or NaN if any is NaN.
    Max,
    /// Bitwise "and".
    BitAnd,
    /// Bitwise "or".
    BitOr,
    /// Bitwise "exclusive or".
    BitXor,
    /// The sum of each rank's values times that rank's factor.
    PremulSum(f64),
}

impl Op {
    fn convert(self) -> (i32, raw::DdpCallOptions) {
        let (op, premul_factor) = match self {
            Self::Sum => (raw::DDP_SUM, 0.0),
            Self::Avg => (raw::DDP_AVG, 0.0),
            Self::Product => (raw::DDP_PRODUCT, 0.0),
            Self::Min => (raw::DDP_MIN, 0.0),
            Self::Max => (raw::DDP_MAX, 0.0),
            Self::BitAnd => (raw::DDP_BAND, 0.0),
            Self::BitOr => (raw::DDP_BOR, 0.0),
            Self::BitXor => (raw::DDP_BXOR, 0.0),
            Self::PremulSum(factor) => (raw::DDP_PREMUL_SUM, factor),
        };
        let struct_size = struct_size::<raw::DdpCallOptions>();
        (
            op,
            raw::DdpCallOptions {
                struct_size,
                premul_factor,
                ..Default::default()
            },
        )
    }
}

/// Defines each call twice: on a `Group` it blocks, and on a `Scope` it starts work.
macro_rules! calls {
    (<$a:lifetime> |$group:ident, $work:ident| $(
        $(#[$doc:meta])* fn $name:ident($($parameter:ident: $type:ty),*) $body:block
    )*) => {
        #[allow(clippy::extra_unused_lifetimes)]
        impl Group {$(
            $(#[$doc])*
            pub fn $name<$a>(&self $(, $parameter: $type)*) -> Result<()> {
                let ($group, $work) = (self.raw(), null_mut());
                // SAFETY: the tensors are borrowed until the call has returned.
                check(unsafe { $body })
            }
        )*}

        impl<$a> Scope<$a, '_> {$(
            #[doc = concat!("Starts [`Group::", stringify!($name), "`].")]
            pub fn $name(&$a self $(, $parameter: $type)*) -> Result<Work<$a>> {
                // SAFETY: the tensors are borrowed until the scope has waited for the work.
                self.start(|$group, $work| unsafe { $body })
            }
        )*}
    };
}

calls! {
    <'a> |group, work|

    /// Replaces the tensor by its reduction over the ranks.
    fn all_reduce(tensor: impl Into<TensorMut<'a>>, op: Op) {
        let (op, options) = op.convert();
        raw::PG_allreduce(group, &tensor.into().0.describe(), 1, op, &options, work)
    }

    /// Does an all-reduce of each tensor, in one call.
    fn all_reduce_coalesced(tensors: impl IntoIterator<Item = impl Into<TensorMut<'a>>>, op: Op) {
        let (all, (op, options)) = (List::outputs(tensors), op.convert());
        raw::PG_allreduce_coalesced(group, all.items(), all.count(), op, &options, work)
    }

    /// Replaces the tensor's values by the root's.
    fn broadcast(tensor: impl Into<TensorMut<'a>>, root: usize) {
        raw::PG_broadcast(group, &tensor.into().0.describe(), 1, number(root), null(), work)
    }

    /// Does a broadcast of each tensor, in one call.
    fn broadcast_coalesced(
        tensors: impl IntoIterator<Item = impl Into<TensorMut<'a>>>,
        root: usize
    ) {
        let all = List::outputs(tensors);
        raw::PG_broadcast_coalesced(group, all.items(), all.count(), 0, number(root), null(), work)
    }

    /// Replaces the root's tensor by the reduction. The others' stay as they are.
    fn reduce(tensor: impl Into<TensorMut<'a>>, root: usize, op: Op) {
        let (op, options) = op.convert();
        raw::PG_reduce(group, &tensor.into().0.describe(), number(root), op, &options, work)
    }

    /// Fills output `r` with rank `r`'s input. Shapes may differ between ranks.
    fn all_gather(
        outputs: impl IntoIterator<Item = impl Into<TensorMut<'a>>>,
        input: impl Into<Tensor<'a>>
    ) {
        let (to, from) = (List::outputs(outputs), input.into().0);
        raw::PG_allgather(group, to.items(), to.count(), &from.describe(), null(), work)
    }

    /// Fills the output with all ranks' inputs, end to end.
    fn all_gather_into_tensor(output: impl Into<TensorMut<'a>>, input: impl Into<Tensor<'a>>) {
        let (to, from) = (output.into().0, input.into().0);
        raw::PG_allgather_into_tensor(group, &to.describe(), &from.describe(), null(), work)
    }

    /// An all-gather to the root alone. The others pass an empty list of outputs.
    fn gather(
        outputs: impl IntoIterator<Item = impl Into<TensorMut<'a>>>,
        input: impl Into<Tensor<'a>>,
        root: usize
    ) {
        let (to, from) = (List::outputs(outputs), input.into().0);
        raw::PG_gather(group, to.items(), to.count(), &from.describe(), number(root), null(), work)
    }

    /// Fills rank `r`'s output with the root's input `r`. The others pass an empty list of inputs.
    fn scatter(
        output: impl Into<TensorMut<'a>>,
        inputs: impl IntoIterator<Item = impl Into<Tensor<'a>>>,
        root: usize
    ) {
        let (to, from, root) = (output.into().0, List::inputs(inputs), number(root));
        raw::PG_scatter(group, &to.describe(), from.items(), from.count(), root, null(), work)
    }

    /// Fills rank `r`'s output with the reduction of all ranks' input `r`.
    fn reduce_scatter(
        output: impl Into<TensorMut<'a>>,
        inputs: impl IntoIterator<Item = impl Into<Tensor<'a>>>,
        op: Op
    ) {
        let (to, from, (op, options)) = (output.into().0, List::inputs(inputs), op.convert());
        let (items, count) = (from.items(), from.count());
        raw::PG_reduce_scatter(group, &to.describe(), items, count, op, &options, work)
    }

    /// A reduce-scatter of the equal parts of one input.
    fn reduce_scatter_tensor(
        output: impl Into<TensorMut<'a>>,
        input: impl Into<Tensor<'a>>,
        op: Op
    ) {
        let (to, from, (op, options)) = (output.into().0, input.into().0, op.convert());
        raw::PG_reduce_scatter_tensor(group, &to.describe(), &from.describe(), op, &options, work)
    }

    /// Sends input `r` to rank `r`, and fills output `r` from it.
    fn all_to_all(
        outputs: impl IntoIterator<Item = impl Into<TensorMut<'a>>>,
        inputs: impl IntoIterator<Item = impl Into<Tensor<'a>>>
    ) {
        let (to, from) = (List::outputs(outputs), List::inputs(inputs));
        raw::PG_alltoall(group, to.items(), to.count(), from.items(), from.count(), null(), work)
    }

    /// An all-to-all of tensors cut into so many rows a rank. An empty list means equal parts.
    fn all_to_all_single(
        output: impl Into<TensorMut<'a>>,
        input: impl Into<Tensor<'a>>,
        output_rows: &[usize],
        input_rows: &[usize]
    ) {
        let (to, from) = (output.into().0, input.into().0);
        let (received, sent) = (numbers(output_rows), numbers(input_rows));
        raw::PG_alltoall_single(
            group, &to.describe(), &from.describe(), received.as_ptr(), number(received.len()),
            sent.as_ptr(), number(sent.len()), null(), work,
        )
    }

    /// Waits until every rank has called it.
    fn barrier() {
        raw::PG_barrier(group, null(), work)
    }

    /// Sends the tensor, and waits until it has been received. Messages of one sender and tag
    /// arrive in order.
    fn send(tensor: impl Into<Tensor<'a>>, destination: usize, tag: u32) {
        let from = tensor.into().0;
        raw::PG_send(group, &from.describe(), number(destination), tag.into(), null(), work)
    }
}

pub(crate) fn source_number(source: Option<usize>) -> i64 {
    source.map_or(raw::DDP_ANY_SOURCE.into(), number)
}

impl Group {
    /// Fills the tensor with a message from the source, or from any rank. Returns the sender.
    pub fn recv<'a>(
        &self,
        tensor: impl Into<TensorMut<'a>>,
        source: Option<usize>,
        tag: u32,
    ) -> Result<usize> {
        let (to, source) = (tensor.into().0, source_number(source));
        let sender = result(|sender| unsafe {
            raw::PG_recv(
                self.raw(),
                &to.describe(),
                source,
                tag.into(),
                null(),
                sender,
                null_mut(),
            )
        })?;
        Ok(sender as usize)
    }
}

impl<'a> Scope<'a, '_> {
    /// Starts [`Group::recv`]. [`Work::source`] gives the sender.
    pub fn recv(
        &'a self,
        tensor: impl Into<TensorMut<'a>>,
        source: Option<usize>,
        tag: u32,
    ) -> Result<Work<'a>> {
        let (to, source) = (tensor.into().0, source_number(source));
        self.start(|group, work| unsafe {
            raw::PG_recv(
                group,
                &to.describe(),
                source,
                tag.into(),
                null(),
                null_mut(),
                work,
            )
        })
    }
}
