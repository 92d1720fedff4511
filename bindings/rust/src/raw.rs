//! All of `ddpffi.h` under its own names. That header is the reference.
//!
//! The library is opened at the first call: from the folder that pkg-config gave when the crate was
//! built, or else from where the dynamic loader looks. It is not linked, because Cargo gives a
//! dependency no way to set a program's search path. A call panics if the library is missing, or is
//! older than this crate.

#![allow(
    missing_docs,
    non_snake_case,
    clippy::missing_safety_doc,
    clippy::too_many_arguments
)]

use std::ffi::{c_char, c_int, c_void, CStr, CString};
use std::sync::OnceLock;

extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    fn dlerror() -> *const c_char;
}

fn open_library() -> usize {
    const RTLD_NOW: c_int = 2;
    let built_with = concat!(env!("DDPFFI_LIBDIR"), "/libddpffi.so.1");
    let exists = std::path::Path::new(built_with).exists();
    let path = CString::new(if exists { built_with } else { "libddpffi.so.1" }).unwrap();
    // SAFETY: the strings are NUL-terminated, and the function has this type in every release.
    unsafe {
        let library = dlopen(path.as_ptr(), RTLD_NOW);
        assert!(
            !library.is_null(),
            "cannot load ddpffi: {:?}",
            CStr::from_ptr(dlerror())
        );
        let version: Option<extern "C" fn() -> i32> =
            std::mem::transmute(dlsym(library, c"ddpffi_abi_version".as_ptr()));
        let version = version.map_or(0, |version| version());
        assert!(
            version >= DDP_ABI_VERSION,
            "{path:?} has ABI version {version}, but this crate needs {DDP_ABI_VERSION}"
        );
        library as usize
    }
}

fn find_function(name: &str) -> *mut c_void {
    static LIBRARY: OnceLock<usize> = OnceLock::new();
    let (library, name) = (
        *LIBRARY.get_or_init(open_library),
        CString::new(name).unwrap(),
    );
    // SAFETY: the library is never closed.
    let address = unsafe { dlsym(library as *mut c_void, name.as_ptr()) };
    assert!(
        !address.is_null(),
        "the ddpffi library is too old to have {name:?}"
    );
    address
}

macro_rules! c_struct {
    ($name:ident, $size:literal) => {
        const _: () = assert!(std::mem::size_of::<$name>() == $size);

        /// All zeros, which for options means the defaults. Set `struct_size` yourself.
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: the fields are numbers, raw pointers and optional functions.
                unsafe { std::mem::zeroed() }
            }
        }
    };
}

macro_rules! c_functions {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[inline]
        pub unsafe fn $name($($parameter: $type),*) $(-> $result)? {
            type Function = unsafe extern "C" fn($($type),*) $(-> $result)?;
            static FUNCTION: OnceLock<Function> = OnceLock::new();
            let find = || std::mem::transmute::<*mut c_void, Function>(find_function(stringify!($name)));
            FUNCTION.get_or_init(find)($($parameter),*)
        }
    )*};
}

include!("generated.rs");
