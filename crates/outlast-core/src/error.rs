//! Why a call was refused. Each variant tells the caller what to do next.

use outlast_proto::api::multi_operation_execution_failure::OperationStatus;
use outlast_proto::api::{Failure, ResourceExhaustedCause};

use crate::{EntityId, NamespaceKey, OwnedRunId, Shard};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The request is wrong, and would be wrong again.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("Namespace {0} is not found.")]
    NamespaceNotFound(String),
    #[error("Namespace {0} already exists.")]
    NamespaceExists(String),
    #[error("{0}")]
    Exists(String),
    #[error("{message}")]
    AlreadyStarted { message: String, run_id: OwnedRunId, request_id: String },
    #[error("activity execution already started")]
    ActivityStarted { run_id: OwnedRunId, request_id: String },
    /// The request is fine, but not in the present state.
    #[error("{0}")]
    Precondition(String),
    /// The workflow cannot take a query or update until its tasks succeed.
    #[error("{0}")]
    NotReady(String),
    #[error("{0}")]
    QueryFailed(String, Option<Box<Failure>>),
    /// Try again later.
    #[error("{1}")]
    Exhausted(ResourceExhaustedCause, String),
    /// Try again. The call may or may not have taken effect.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    DeadlineExceeded(String),
    /// The caller has not shown who it is.
    #[error("{0}")]
    Unauthenticated(String),
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    Unimplemented(String),
    /// One part of an update-with-start failed: 0 is the start, 1 the update.
    #[error("Update-with-Start could not be executed.")]
    InOperation(usize, Box<Error>),
    /// Ask the shard's owner. Nothing has changed here that a repeat would not recognise.
    #[error("the work is moving to another node")]
    NotOwner(Shard),
    /// Ask the namespace's active cluster. As with `NotOwner`, the call can be repeated there.
    #[error("the namespace is not active on this cluster at the moment")]
    NamespaceNotActive(NamespaceKey),
    /// The status with which another cluster has refused a call. Between the nodes of one cluster, an error
    /// keeps its own variant.
    #[error("{}", .0.message)]
    Relayed(Box<OperationStatus>),
    /// What is stored is not what was written. Trying again will not help.
    #[error("stored data is damaged: {0}")]
    Damaged(String),
    /// A fault in the server or its store.
    #[error("{0}")]
    Internal(String),
}

impl Error {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Invalid(message.into())
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::NotFound(message.into())
    }

    pub fn damaged(cause: impl std::fmt::Display) -> Self {
        Self::Damaged(cause.to_string())
    }

    /// Names the entity that is damaged, for the log and for a caller that did not ask for it by name.
    pub fn about(self, entity_id: &EntityId) -> Self {
        match self {
            Self::Damaged(cause) => Self::Damaged(format!("{entity_id}: {cause}")),
            other => other,
        }
    }

    pub fn in_operation(self, index: usize) -> Self {
        match self {
            // These must stay as they are, so that the whole call is sent on.
            Self::NotOwner(_) | Self::NamespaceNotActive(_) => self,
            other => Self::InOperation(index, Box::new(other)),
        }
    }
}

/// Returns [`Error::Invalid`] with the formatted message unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::Error::Invalid(format!($($message)+)).into()),
        }
    };
}
