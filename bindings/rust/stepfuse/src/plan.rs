//! Attention's plans.

use std::ffi::CStr;
use std::ptr;

use crate::call::Call;
use crate::error::check;
use crate::{sys, Backend, Context, Cpu, Result};

type Planner<A> = unsafe extern "C" fn(
    *const sys::stepfuse_context,
    *const A,
    *mut *mut sys::stepfuse_sdpa_plan,
) -> sys::stepfuse_status;

/// The kernels for one case of [attention](crate::ops::sdpa), forward or backward.
///
/// A call's `make_plan` makes one, and its `plan` setter takes one. It serves any number of threads
/// and streams of its device. A call that it was not made for is an error. Dropping it waits for
/// all work on the GPU.
#[derive(Debug)]
pub struct SdpaPlan<B: Backend = Cpu> {
    context: Context<B>,
    raw: *mut sys::stepfuse_sdpa_plan,
}

// SAFETY: sdpa.h ties a plan to no thread.
unsafe impl<B: Backend> Send for SdpaPlan<B> {}
// SAFETY: sdpa.h lets any number of threads use one at once.
unsafe impl<B: Backend> Sync for SdpaPlan<B> {}

impl<B: Backend> SdpaPlan<B> {
    /// # Safety
    ///
    /// `make` is the `_plan` function of the operator that takes `A`.
    pub(crate) unsafe fn new<A>(call: &Call<'_, B, A>, make: Planner<A>) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: all three pointers are live, and planning reads no tensor's data.
        check(unsafe { make(call.context.as_raw(), &call.args, &mut raw) })?;
        let context = call.context.clone();
        Ok(Self { context, raw })
    }

    /// What runs its calls, as "tiled" or "cuDNN 9.19.0", perhaps with remarks after a comma.
    pub fn description(&self) -> String {
        // SAFETY: the string is never null, and lasts as long as the plan.
        let text = unsafe { CStr::from_ptr(sys::stepfuse_sdpa_plan_description(self.raw)) };
        text.to_string_lossy().into_owned()
    }

    /// The library's plan, for calls through [`sys`]. It lasts as long as `self`.
    pub fn as_raw(&self) -> *const sys::stepfuse_sdpa_plan {
        self.raw
    }
}

impl<B: Backend> Drop for SdpaPlan<B> {
    fn drop(&mut self) {
        // SAFETY: no call borrows the plan, and the work of earlier ones, on whatever stream, has
        // then finished. Where waiting fails, the plan is leaked.
        unsafe {
            if sys::stepfuse_device_synchronize(self.context.as_raw()) == sys::STEPFUSE_OK {
                sys::stepfuse_sdpa_plan_destroy(self.raw);
            }
        }
    }
}
