//! Device memory and a stream from the CUDA driver, which is opened at run time so that the
//! program starts without one. A larger program would take them from a CUDA crate.

use std::ffi::{c_void, CStr};
use std::os::raw::{c_char, c_int, c_uint};
use std::{mem, ptr};

use stepfuse::{Context, Cuda, DType, Element, Tensor, TensorMut, Workspace};

use crate::{memory::Memory, Result};

type Pointer = *mut c_void;

const RTLD_NOW: c_int = 2;
const CU_STREAM_NON_BLOCKING: c_uint = 1;

#[link(name = "dl")]
extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> Pointer;
    fn dlsym(library: Pointer, name: *const c_char) -> Pointer;
    fn dlerror() -> *const c_char;
}

/// Declares functions of cuda.h as methods of `Driver` that turn a status into a result.
macro_rules! driver_functions {
    ($(fn $name:ident($($parameter:ident: $c_type:ty),*);)*) => {$(
        #[allow(non_snake_case)]
        unsafe fn $name(&self, $($parameter: $c_type),*) -> Result<()> {
            let symbol = loaded(dlsym(self.0, concat!(stringify!($name), "\0").as_ptr().cast()))?;
            type Function = unsafe extern "C" fn($($c_type),*) -> c_int;
            match mem::transmute::<Pointer, Function>(symbol)($($parameter),*) {
                0 => Ok(()),
                status => Err(format!("{}: CUDA error {status}", stringify!($name)).into()),
            }
        }
    )*};
}

struct Driver(Pointer);

impl Driver {
    driver_functions! {
        fn cuInit(flags: c_uint);
        fn cuDeviceGet(device: *mut c_int, number: c_int);
        fn cuDevicePrimaryCtxRetain(context: *mut Pointer, device: c_int);
        fn cuCtxSetCurrent(context: Pointer);
        fn cuStreamCreate(stream: *mut Pointer, flags: c_uint);
        fn cuStreamSynchronize(stream: Pointer);
        fn cuMemAlloc_v2(data: *mut Pointer, bytes: usize);
        fn cuMemcpyHtoDAsync_v2(to: Pointer, from: *const c_void, bytes: usize, stream: Pointer);
        fn cuMemcpyDtoHAsync_v2(to: Pointer, from: *const c_void, bytes: usize, stream: Pointer);
    }
}

fn loaded(address: Pointer) -> Result<Pointer> {
    if address.is_null() {
        // SAFETY: dlopen or dlsym has just failed, so there is a message.
        let message = unsafe { CStr::from_ptr(dlerror()) };
        return Err(message.to_string_lossy().into());
    }
    Ok(address)
}

/// GPU 0, with one stream that all work and copies are on. Nothing is freed before the program
/// ends. Together these keep the rules for asynchronous work that `stepfuse::Cuda` lists.
pub struct Gpu {
    driver: Driver,
    context: Context<Cuda>,
}

impl Gpu {
    pub fn open() -> Result<Self> {
        let context = Context::cuda(0)?;
        let (mut device, mut primary, mut stream) = (0, ptr::null_mut(), ptr::null_mut());
        // SAFETY: each result has a place, and the stream is made in GPU 0's primary context.
        unsafe {
            let driver = Driver(loaded(dlopen("libcuda.so.1\0".as_ptr().cast(), RTLD_NOW))?);
            driver.cuInit(0)?;
            driver.cuDeviceGet(&mut device, 0)?;
            driver.cuDevicePrimaryCtxRetain(&mut primary, device)?;
            driver.cuCtxSetCurrent(primary)?;
            driver.cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING)?;
            let context = context.on_stream(stream)?;
            Ok(Self { driver, context })
        }
    }

    fn allocate(&self, bytes: usize) -> Result<Pointer> {
        let mut data = ptr::null_mut();
        // SAFETY: the result has a place.
        unsafe { self.driver.cuMemAlloc_v2(&mut data, bytes)? };
        Ok(data)
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        unsafe { self.driver.cuStreamSynchronize(self.context.stream()) }
    }
}

impl Drop for Gpu {
    /// The context has to outlast its work, even when training stops at an error.
    fn drop(&mut self) {
        let _ = self.synchronize();
    }
}

impl Memory<Cuda> for Gpu {
    fn context(&self) -> &Context<Cuda> {
        &self.context
    }

    fn workspace(&self, bytes: usize) -> Result<Workspace<'_, Cuda>> {
        let data = self.allocate(bytes)?;
        // SAFETY: the memory is new, and of this size.
        Ok(unsafe { Workspace::from_raw_parts(&self.context, data, bytes) })
    }

    fn upload<T: Element>(&self, values: &[T], shape: &[usize]) -> Result<TensorMut<'_, Cuda>> {
        let (len, bytes) = (values.len(), mem::size_of_val(values));
        let data = self.allocate(bytes)?;
        let (from, stream) = (values.as_ptr().cast(), self.context.stream());
        // SAFETY: both sides have this size, and the copy ends before `values` can.
        unsafe {
            self.driver
                .cuMemcpyHtoDAsync_v2(data, from, bytes, stream)?
        };
        self.synchronize()?;
        // SAFETY: the memory is new, and of this size.
        Ok(unsafe { TensorMut::from_raw_parts(&self.context, data.cast::<T>(), len, shape)? })
    }

    fn download(&self, vector: Tensor<'_, Cuda>) -> Result<Vec<f32>> {
        assert!(vector.dtype() == DType::F32 && vector.strides() == [1]);
        let mut values = vec![0.0f32; vector.shape()[0]];
        let bytes = mem::size_of_val(&values[..]);
        let (to, from) = (values.as_mut_ptr().cast(), vector.as_ptr());
        let stream = self.context.stream();
        // SAFETY: both sides have this size, and the copy ends before `values` is read.
        unsafe { self.driver.cuMemcpyDtoHAsync_v2(to, from, bytes, stream)? };
        self.synchronize()?;
        Ok(values)
    }
}
