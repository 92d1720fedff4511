use std::ffi::c_void;
use std::marker::PhantomData;

use crate::raw;
use crate::support::{number, numbers};

/// What a tensor can hold.
///
/// # Safety
///
/// The type must have the size of `DTYPE`, and every value of that dtype must be valid for it.
pub unsafe trait Element: Copy + Default + Send + Sync + 'static {
    /// A `DdpDtype`.
    const DTYPE: i32;
    /// The library's name for that dtype.
    const NAME: &'static str;
}

/// The bits of an IEEE half-precision number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct F16(pub u16);

/// The upper 16 bits of an `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Bf16(pub u16);

/// A complex number.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Complex<T> {
    /// The real part.
    pub re: T,
    /// The imaginary part.
    pub im: T,
}

macro_rules! elements {
    ($($type:ty: $dtype:ident $name:literal,)*) => {$(
        unsafe impl Element for $type {
            const DTYPE: i32 = raw::$dtype;
            const NAME: &'static str = $name;
        }
    )*};
}

// The generated layouts hold only where `usize` has 64 bits.
elements! {
    i8: DDP_INT8 "int8", i16: DDP_INT16 "int16", i32: DDP_INT32 "int32", i64: DDP_INT64 "int64",
    u8: DDP_UINT8 "uint8", u16: DDP_UINT16 "uint16", u32: DDP_UINT32 "uint32",
    u64: DDP_UINT64 "uint64", isize: DDP_INT64 "int64", usize: DDP_UINT64 "uint64",
    F16: DDP_FLOAT16 "float16", Bf16: DDP_BFLOAT16 "bfloat16", bool: DDP_BOOL "bool",
    f32: DDP_FLOAT32 "float32", f64: DDP_FLOAT64 "float64",
    Complex<f32>: DDP_COMPLEX64 "complex64", Complex<f64>: DDP_COMPLEX128 "complex128",
}

/// Dense memory, with no lifetime.
#[derive(Clone, Debug)]
pub(crate) struct Memory {
    data: *mut c_void,
    dtype: i32,
    dtype_name: &'static str,
    length: i64,
    /// `None` is one dimension, which needs no allocation.
    shape: Option<Vec<i64>>,
}

// SAFETY: the elements are `Send` and `Sync`, and the types that hold this carry their borrow.
unsafe impl Send for Memory {}
unsafe impl Sync for Memory {}

impl Memory {
    fn new<T: Element>(data: *mut T, length: usize) -> Self {
        Self {
            data: data.cast(),
            dtype: T::DTYPE,
            dtype_name: T::NAME,
            length: number(length),
            shape: None,
        }
    }

    fn reshape(&mut self, shape: &[usize]) {
        let count = shape
            .iter()
            .try_fold(1, |count: usize, &extent| count.checked_mul(extent));
        let length = self.length;
        assert!(
            count.map(number) == Some(length),
            "{length} elements cannot have the shape {shape:?}"
        );
        self.shape = Some(numbers(shape));
    }

    fn shape(&self) -> &[i64] {
        self.shape
            .as_deref()
            .unwrap_or(std::slice::from_ref(&self.length))
    }

    /// The descriptor points into `self`.
    pub fn describe(&self) -> raw::DdpTensor {
        let (shape, data, dtype) = (self.shape(), self.data, self.dtype);
        let ndim = shape.len().try_into().unwrap_or(i32::MAX);
        raw::DdpTensor {
            data,
            dtype,
            ndim,
            shape: shape.as_ptr(),
            ..Default::default()
        }
    }

    /// Such as `float32[2, 3]`, as the library writes it.
    pub fn form(&self) -> String {
        format!("{}{:?}", self.dtype_name, self.shape())
    }
}

/// Memory that a call reads. Calls convert a reference to a slice, an array or a `Vec` by
/// themselves.
#[derive(Clone, Debug)]
pub struct Tensor<'a>(pub(crate) Memory, PhantomData<&'a [u8]>);

/// Memory that a call writes. Calls convert a mutable reference to a slice, an array or a `Vec`.
#[derive(Debug)]
pub struct TensorMut<'a>(pub(crate) Memory, PhantomData<&'a mut [u8]>);

macro_rules! tensor_type {
    ($name:ident, $pointer:ident $(, $mutable:tt)?) => {
        impl<'a> $name<'a> {
            /// Gives the values a row-major shape.
            ///
            /// # Panics
            ///
            /// If the shape has another number of elements.
            pub fn new<T: Element>(values: &'a $($mutable)? [T], shape: &[usize]) -> Self {
                let mut tensor = Self::from(values);
                tensor.0.reshape(shape);
                tensor
            }
        }

        impl<'a, T: Element> From<&'a $($mutable)? [T]> for $name<'a> {
            fn from(values: &'a $($mutable)? [T]) -> Self {
                Self(Memory::new(values.$pointer() as *mut T, values.len()), PhantomData)
            }
        }

        impl<'a, T: Element> From<&'a $($mutable)? Vec<T>> for $name<'a> {
            fn from(values: &'a $($mutable)? Vec<T>) -> Self {
                Self::from(&$($mutable)? values[..])
            }
        }

        impl<'a, T: Element, const N: usize> From<&'a $($mutable)? [T; N]> for $name<'a> {
            fn from(values: &'a $($mutable)? [T; N]) -> Self {
                Self::from(&$($mutable)? values[..])
            }
        }
    };
}

tensor_type!(Tensor, as_ptr);
tensor_type!(TensorMut, as_mut_ptr, mut);

/// A list of tensors as the C ABI takes it.
pub(crate) struct List {
    descriptors: Vec<raw::DdpTensor>,
    _shapes: Vec<Memory>,
}

impl List {
    fn new(tensors: Vec<Memory>) -> Self {
        Self {
            descriptors: tensors.iter().map(Memory::describe).collect(),
            _shapes: tensors,
        }
    }

    pub fn inputs<'a>(tensors: impl IntoIterator<Item = impl Into<Tensor<'a>>>) -> Self {
        Self::new(tensors.into_iter().map(|tensor| tensor.into().0).collect())
    }

    pub fn outputs<'a>(tensors: impl IntoIterator<Item = impl Into<TensorMut<'a>>>) -> Self {
        Self::new(tensors.into_iter().map(|tensor| tensor.into().0).collect())
    }

    pub fn items(&self) -> *const raw::DdpTensor {
        self.descriptors.as_ptr()
    }

    pub fn count(&self) -> i64 {
        number(self.descriptors.len())
    }
}
