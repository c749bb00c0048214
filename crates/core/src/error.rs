/// Why a call was refused or failed. A refused call has written nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong.
    #[error("{name}: {reason}")]
    Argument {
        /// The argument, as the caller spells it.
        name: &'static str,
        /// What is wrong with it.
        reason: String,
    },
    /// The call is valid, but this machine or cell cannot run it: no driver, or no code for the GPU.
    #[error("{0}")]
    Unavailable(String),
    /// The driver or a kernel reported a failure.
    #[error("{0}")]
    Device(String),
}

impl Error {
    /// An [`Error::Argument`].
    #[cold]
    pub fn argument(name: &'static str, reason: impl Into<String>) -> Self {
        Self::Argument { name, reason: reason.into() }
    }
}

/// The result of every fallible warpcell call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns an [`Error::Argument`] for `$name` unless `$condition` holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $name:expr, $($reason:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::argument($name, format!($($reason)+)));
        }
    };
}
