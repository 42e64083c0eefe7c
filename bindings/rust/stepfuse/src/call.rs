//! The one implementation behind every operator's type.

use std::mem::{self, MaybeUninit};

use crate::backend::Queue;
use crate::error::check;
use crate::view::View;
use crate::{sys, Backend, Context, Result, Scalar, Workspace, WorkspaceSize};

pub(crate) type Initializer<T> = unsafe extern "C" fn(*mut T, usize) -> sys::stepfuse_status;
pub(crate) type WorkspaceQuery<A> = unsafe extern "C" fn(
    sys::stepfuse_backend,
    *const A,
    *mut sys::stepfuse_workspace_size,
) -> sys::stepfuse_status;
pub(crate) type Runner<A> =
    unsafe extern "C" fn(*const sys::stepfuse_launch, *const A) -> sys::stepfuse_status;

/// A struct with the library's defaults.
///
/// # Safety
///
/// `initialize` is the `_init` function of `T`, in a library whose ABI has been checked.
pub(crate) unsafe fn with_defaults<T>(initialize: Initializer<T>) -> T {
    let mut value = MaybeUninit::uninit();
    // SAFETY: the pointer is to as many bytes as the size says.
    let status = unsafe { initialize(value.as_mut_ptr(), mem::size_of::<T>()) };
    check(status).expect("an _init function refuses only a null pointer or an impossible size");
    // SAFETY: it has written every byte.
    unsafe { value.assume_init() }
}

/// An operator's argument struct.
///
/// # Safety
///
/// The constants are the three functions of the operator that takes `Self`.
pub(crate) unsafe trait Args: Sized {
    const NAME: &'static str;
    const INIT: Initializer<Self>;
    const WORKSPACE: WorkspaceQuery<Self>;
    const RUN: Runner<Self>;
}

/// Arguments being gathered. The setters in macros.rs put into `args` only views and plans that are
/// borrowed for `'a`, exclusively where the operator writes them.
#[derive(Debug)]
pub(crate) struct Call<'a, B: Backend, A> {
    pub context: &'a Context<B>,
    pub args: A,
    /// The first argument from another queue. It fails the call, so that setters can chain.
    stranger: Option<(&'static str, Queue)>,
}

impl<'a, B: Backend, A: Args> Call<'a, B, A> {
    pub fn new(context: &'a Context<B>) -> Self {
        Self {
            context,
            // SAFETY: `Args` vouches for the function, and the context for the ABI.
            args: unsafe { with_defaults(A::INIT) },
            stranger: None,
        }
    }

    pub fn tensor(&mut self, name: &'static str, view: View) -> sys::stepfuse_tensor {
        if view.queue != self.context.queue {
            self.stranger.get_or_insert((name, view.queue));
        }
        view.to_raw()
    }

    pub fn scalar(&mut self, name: &'static str, scalar: Scalar<'a, B>) -> sys::stepfuse_scalar {
        let (value, tensor) = match scalar {
            // SAFETY: all zero is the tensor that is not given.
            Scalar::Value(value) => (value, unsafe { mem::zeroed() }),
            Scalar::Tensor(tensor) => (0.0, self.tensor(name, tensor.view)),
        };
        sys::stepfuse_scalar { value, tensor }
    }

    pub fn workspace_size(&self) -> Result<WorkspaceSize> {
        let mut size = sys::stepfuse_workspace_size {
            least_bytes: 0,
            preferred_bytes: 0,
        };
        // SAFETY: the query reads no tensor's data.
        check(unsafe { (A::WORKSPACE)(B::RAW, &self.args, &mut size) })?;
        Ok(WorkspaceSize {
            least_bytes: size.least_bytes as usize,
            preferred_bytes: size.preferred_bytes as usize,
        })
    }

    pub fn run(&mut self, workspace: &mut Workspace<'_, B>) -> Result<()> {
        let own = self.context.queue;
        let (name, queue) = self.stranger.unwrap_or(("the workspace", workspace.queue));
        own.admit(A::NAME, name, queue)?;
        // SAFETY: this is the struct's own initializer, and the context vouches for the ABI.
        let mut launch = unsafe { with_defaults(sys::stepfuse_launch_init) };
        launch.context = self.context.as_raw();
        launch.stream = own.stream as *mut _;
        launch.workspace = workspace.as_mut_ptr();
        launch.workspace_bytes = workspace.bytes() as u64;
        // SAFETY: each view lies within memory of this back end and queue that is still borrowed,
        // exclusively if it is written, and so does the workspace. The library checks the rest.
        check(unsafe { (A::RUN)(&launch, &self.args) })
    }
}
