//! The macros that the generated `ops` module is written in.

/// An enum of the headers.
macro_rules! choice {
    (
        $(#[$doc:meta])* enum $name:ident;
        $($(#[$variant_doc:meta])* $variant:ident = $constant:ident;)*
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(i64)]
        pub enum $name {
            $($(#[$variant_doc])* $variant = $crate::sys::$constant,)*
        }
    };
}

/// An operator's type, and the method of `Context` that starts a call to it.
macro_rules! operator {
    (
        $(#[$doc:meta])* struct $name:ident($args:ident);
        fn $method:ident($init:ident, $workspace:ident, $run:ident);
        $($(#[$setter_doc:meta])* $kind:ident $setter:ident $details:tt;)*
    ) => {
        // SAFETY: the generator names all four after one operator.
        unsafe impl $crate::call::Args for $crate::sys::$args {
            const NAME: &'static str = stringify!($run);
            const INIT: $crate::call::Initializer<Self> = $crate::sys::$init;
            const WORKSPACE: $crate::call::WorkspaceQuery<Self> = $crate::sys::$workspace;
            const RUN: $crate::call::Runner<Self> = $crate::sys::$run;
        }

        $(#[$doc])*
        #[derive(Debug)]
        #[must_use = "a call does nothing until it is run"]
        pub struct $name<'a, B: $crate::Backend>($crate::call::Call<'a, B, $crate::sys::$args>);

        impl<B: $crate::Backend> $crate::Context<B> {
            #[doc = concat!("Starts a call to `", stringify!($run), "`, with its defaults.")]
            pub fn $method(&self) -> $name<'_, B> {
                $name($crate::call::Call::new(self))
            }
        }

        impl<'a, B: $crate::Backend> $name<'a, B> {
            $(setter! { $(#[$setter_doc])* $kind $setter $details })*

            /// Checks the arguments, and says how much scratch they need. Reads no data.
            pub fn workspace_size(&self) -> $crate::Result<$crate::WorkspaceSize> {
                self.0.workspace_size()
            }

            /// Runs the operator, or on a GPU enqueues it. Allocates nothing on the device.
            pub fn run_with(
                &mut self,
                workspace: &mut $crate::Workspace<'_, B>,
            ) -> $crate::Result<()> {
                self.0.run(workspace)
            }

            /// The C struct as it stands.
            pub fn as_raw(&self) -> &$crate::sys::$args {
                &self.0.args
            }
        }

        impl $name<'_, $crate::Cpu> {
            /// Runs the operator in a new workspace of its preferred size.
            pub fn run(&mut self) -> $crate::Result<()> {
                let bytes = self.workspace_size()?.preferred_bytes;
                self.run_with(&mut $crate::Workspace::new(bytes)?)
            }
        }
    };
}

/// One method of an operator's type, whose lifetime is `'a` and whose back end is `B`.
macro_rules! setter {
    ($(#[$doc:meta])* input $field:ident()) => {
        $(#[$doc])*
        pub fn $field(mut self, tensor: impl Into<$crate::Tensor<'a, B>>) -> Self {
            self.0.args.$field = self.0.tensor(stringify!($field), tensor.into().view);
            self
        }
    };
    ($(#[$doc:meta])* output $field:ident()) => {
        $(#[$doc])*
        pub fn $field(mut self, tensor: impl Into<$crate::TensorMut<'a, B>>) -> Self {
            self.0.args.$field = self.0.tensor(stringify!($field), tensor.into().view);
            self
        }
    };
    ($(#[$doc:meta])* in_place $name:ident($output:ident, $input:ident)) => {
        $(#[$doc])*
        pub fn $name(self, tensor: impl Into<$crate::TensorMut<'a, B>>) -> Self {
            let mut call = self.$output(tensor);
            call.0.args.$input = call.0.args.$output;
            call
        }
    };
    ($(#[$doc:meta])* plan $field:ident($make:ident)) => {
        $(#[$doc])*
        pub fn $field(mut self, plan: &'a $crate::SdpaPlan<B>) -> Self {
            self.0.args.$field = plan.as_raw();
            self
        }

        /// Makes a plan for calls that differ from this one only in their data. It may take a
        /// while. A case that cuDNN cannot serve, or its absence, is
        /// [`Unsupported`](crate::ErrorKind::Unsupported); [`tiled`](Self::tiled) then serves.
        pub fn make_plan(&self) -> $crate::Result<$crate::SdpaPlan<B>> {
            // SAFETY: the generator names the function after the operator.
            unsafe { $crate::SdpaPlan::new(&self.0, $crate::sys::$make) }
        }
    };
    ($(#[$doc:meta])* scalar $field:ident()) => {
        $(#[$doc])*
        pub fn $field(mut self, value: impl Into<$crate::Scalar<'a, B>>) -> Self {
            self.0.args.$field = self.0.scalar(stringify!($field), value.into());
            self
        }
    };
    ($(#[$doc:meta])* flag $field:ident()) => {
        $(#[$doc])*
        pub fn $field(mut self, value: bool) -> Self {
            self.0.args.$field = value.into();
            self
        }
    };
    ($(#[$doc:meta])* choice $field:ident($choice:ty)) => {
        $(#[$doc])*
        pub fn $field(mut self, value: $choice) -> Self {
            self.0.args.$field = value as i64;
            self
        }
    };
    ($(#[$doc:meta])* number $field:ident($number:ty)) => {
        $(#[$doc])*
        pub fn $field(mut self, value: $number) -> Self {
            self.0.args.$field = value;
            self
        }
    };
}
