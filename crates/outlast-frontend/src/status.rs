//! The one place where errors become gRPC statuses. SDKs depend on each code and detail.

use outlast_core::{Error, OwnedRunId};
use outlast_proto::api::multi_operation_execution_failure::OperationStatus;
use outlast_proto::api::*;
use outlast_proto::{pack, rpc, unpack};
use prost::Message;
use tonic::{Code, Status};

/// The message travels in a header, twice, and clients refuse large headers.
const MESSAGE_BYTES_MAX: usize = 1500;
const DETAIL_BYTES_MAX: usize = 4000;

pub fn from_error(error: Error) -> Status {
    let OperationStatus { code, message, details } = describe(error);
    let encoded = rpc::Status { code, message: message.clone(), details }.encode_to_vec();
    Status::with_details(Code::from(code), message, encoded.into())
}

/// Another server's refusal, to be passed on as it is.
pub fn to_error(status: &Status) -> Error {
    let details = rpc::Status::decode(status.details()).unwrap_or_default().details;
    Error::Relayed(
        OperationStatus { code: status.code() as i32, message: status.message().into(), details }.into(),
    )
}

/// Which limit refused the call, if one did.
pub fn limit(status: &Status) -> Option<ResourceExhaustedCause> {
    let details = rpc::Status::decode(status.details()).ok()?.details;
    details.iter().find_map(unpack::<ResourceExhaustedFailure>).map(|failure| failure.cause())
}

fn describe(error: Error) -> OperationStatus {
    let mut message = error.to_string();
    if matches!(error, Error::Damaged(_) | Error::Internal(_)) {
        tracing::error!(?message, "a call failed");
    }
    message.truncate(message.floor_char_boundary(MESSAGE_BYTES_MAX));
    let (code, detail) = match error {
        Error::Invalid(_) => (Code::InvalidArgument, None),
        Error::NotFound(_) => (Code::NotFound, Some(pack(&NotFoundFailure::default()))),
        Error::NamespaceNotFound(namespace) => {
            (Code::NotFound, Some(pack(&NamespaceNotFoundFailure { namespace })))
        }
        Error::NamespaceExists(_) => (Code::AlreadyExists, Some(pack(&NamespaceAlreadyExistsFailure {}))),
        Error::Exists(_) => (Code::AlreadyExists, None),
        Error::AlreadyStarted { run_id: OwnedRunId(run_id), request_id: start_request_id, .. } => {
            let failure =
                WorkflowExecutionAlreadyStartedFailure { run_id, start_request_id, ..Default::default() };
            (Code::AlreadyExists, Some(pack(&failure)))
        }
        Error::ActivityStarted { run_id: OwnedRunId(run_id), request_id: start_request_id } => (
            Code::AlreadyExists,
            Some(pack(&ActivityExecutionAlreadyStartedFailure { run_id, start_request_id })),
        ),
        Error::Precondition(_) => (Code::FailedPrecondition, None),
        Error::NotReady(_) => (Code::FailedPrecondition, Some(pack(&WorkflowNotReadyFailure {}))),
        Error::QueryFailed(_, failure) => {
            let failure = failure.map(|failure| outlast_core::shorten_failure(&failure, DETAIL_BYTES_MAX));
            (Code::InvalidArgument, Some(pack(&QueryFailedFailure { failure })))
        }
        Error::Exhausted(cause, _) => {
            let failure = ResourceExhaustedFailure {
                cause: cause.into(),
                scope: ResourceExhaustedScope::Namespace.into(),
            };
            (Code::ResourceExhausted, Some(pack(&failure)))
        }
        Error::Relayed(status) => return *status,
        Error::Unavailable(_) | Error::NotOwner(_) | Error::NamespaceNotActive(_) => {
            (Code::Unavailable, None)
        }
        Error::DeadlineExceeded(_) => (Code::DeadlineExceeded, None),
        Error::Unauthenticated(_) => (Code::Unauthenticated, None),
        Error::Denied(_) => (Code::PermissionDenied, Some(pack(&PermissionDeniedFailure::default()))),
        Error::Unimplemented(_) => (Code::Unimplemented, None),
        Error::Damaged(_) | Error::Internal(_) => (Code::Internal, None),
        Error::InOperation(index, cause) => {
            let details = vec![pack(&MultiOperationExecutionAborted {})];
            let blameless = OperationStatus {
                code: Code::Aborted as i32,
                message: "Operation was aborted.".into(),
                details,
            };
            let mut statuses = vec![blameless; 2];
            statuses[index] = describe(*cause);
            (Code::from(statuses[index].code), Some(pack(&MultiOperationExecutionFailure { statuses })))
        }
    };
    OperationStatus { code: code as i32, message, details: detail.into_iter().collect() }
}
