//! Converts an [`Error`] to and from the message in which it travels between nodes. Nothing is lost, so a caller
//! handles the errors of a request in one way, whichever node has served it.

use outlast_core::{Error, NamespaceKey, OwnedRunId, Shard};

use crate::schema::WireError;
use crate::schema::wire_error::{ActivityStarted, AlreadyStarted, Exhausted, InOperation, Kind, QueryFailed};

impl From<Error> for WireError {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Invalid(message) => Kind::Invalid(message),
            Error::NotFound(message) => Kind::NotFound(message),
            Error::NamespaceNotFound(name) => Kind::NamespaceNotFound(name),
            Error::NamespaceExists(name) => Kind::NamespaceExists(name),
            Error::Exists(message) => Kind::Exists(message),
            Error::AlreadyStarted { message, run_id: OwnedRunId(run_id), request_id } => {
                Kind::AlreadyStarted(AlreadyStarted { message, run_id, request_id })
            }
            Error::ActivityStarted { run_id: OwnedRunId(run_id), request_id } => {
                Kind::ActivityStarted(ActivityStarted { run_id, request_id })
            }
            Error::Precondition(message) => Kind::Precondition(message),
            Error::NotReady(message) => Kind::NotReady(message),
            Error::QueryFailed(message, failure) => Kind::QueryFailed(QueryFailed { message, failure }),
            Error::Exhausted(cause, message) => Kind::Exhausted(Exhausted { cause: cause.into(), message }),
            Error::Unavailable(message) => Kind::Unavailable(message),
            Error::DeadlineExceeded(message) => Kind::DeadlineExceeded(message),
            Error::Unauthenticated(message) => Kind::Unauthenticated(message),
            Error::Denied(message) => Kind::Denied(message),
            Error::Unimplemented(message) => Kind::Unimplemented(message),
            Error::InOperation(index, cause) => {
                let cause = Box::new(Self::from(*cause));
                Kind::InOperation(Box::new(InOperation { index: index as u32, cause }))
            }
            Error::NotOwner(Shard(shard)) => Kind::NotOwner(shard.into()),
            Error::NamespaceNotActive(NamespaceKey(key)) => Kind::NamespaceNotActive(key),
            Error::Relayed(status) => Kind::Relayed(*status),
            Error::Damaged(cause) => Kind::Damaged(cause),
            Error::Internal(message) => Kind::Internal(message),
        };
        Self { kind: Some(kind) }
    }
}

impl From<WireError> for Error {
    fn from(error: WireError) -> Self {
        let Some(kind) = error.kind else {
            // This kind promises nothing about whether the request has taken effect.
            return Self::Unavailable("a node of a newer release gave an error that this one lacks".into());
        };
        match kind {
            Kind::Invalid(message) => Self::Invalid(message),
            Kind::NotFound(message) => Self::NotFound(message),
            Kind::NamespaceNotFound(name) => Self::NamespaceNotFound(name),
            Kind::NamespaceExists(name) => Self::NamespaceExists(name),
            Kind::Exists(message) => Self::Exists(message),
            Kind::AlreadyStarted(AlreadyStarted { message, run_id, request_id }) => {
                Self::AlreadyStarted { message, run_id: OwnedRunId(run_id), request_id }
            }
            Kind::ActivityStarted(ActivityStarted { run_id, request_id }) => {
                Self::ActivityStarted { run_id: OwnedRunId(run_id), request_id }
            }
            Kind::Precondition(message) => Self::Precondition(message),
            Kind::NotReady(message) => Self::NotReady(message),
            Kind::QueryFailed(QueryFailed { message, failure }) => Self::QueryFailed(message, failure),
            Kind::Exhausted(exhausted) => Self::Exhausted(exhausted.cause(), exhausted.message),
            Kind::Unavailable(message) => Self::Unavailable(message),
            Kind::DeadlineExceeded(message) => Self::DeadlineExceeded(message),
            Kind::Unauthenticated(message) => Self::Unauthenticated(message),
            Kind::Denied(message) => Self::Denied(message),
            Kind::Unimplemented(message) => Self::Unimplemented(message),
            Kind::InOperation(operation) => {
                Self::InOperation(operation.index as usize, Box::new(Self::from(*operation.cause)))
            }
            Kind::NotOwner(shard) => Self::NotOwner(Shard(shard as u16)),
            Kind::NamespaceNotActive(key) => Self::NamespaceNotActive(NamespaceKey(key)),
            Kind::Relayed(status) => Self::Relayed(Box::new(status)),
            Kind::Damaged(cause) => Self::Damaged(cause),
            Kind::Internal(message) => Self::Internal(message),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::mem::discriminant;

    use prost::Message;
    use temporalio_protos::temporal::api::enums::v1::ResourceExhaustedCause;
    use temporalio_protos::temporal::api::errordetails::v1::multi_operation_execution_failure::OperationStatus;
    use temporalio_protos::temporal::api::failure::v1::Failure;

    use super::*;

    fn receive(bytes: &[u8]) -> Error {
        WireError::decode(bytes).unwrap().into()
    }

    /// An encoded `WireError` with this field empty, if the schema has such a field.
    fn with_field(number: u32) -> Option<Vec<u8>> {
        use prost::encoding::{WireType, encode_key};
        [WireType::LengthDelimited, WireType::Varint].into_iter().find_map(|wire_type| {
            let mut bytes = Vec::new();
            encode_key(number, wire_type, &mut bytes);
            bytes.push(0);
            WireError::decode(&*bytes).ok()?.kind.map(|_| bytes)
        })
    }

    #[test]
    fn every_kind_of_error_arrives_whole() {
        let text = String::from;
        let started = Error::AlreadyStarted {
            message: text("taken"),
            run_id: OwnedRunId(text("run")),
            request_id: text("request"),
        };
        let failure = Failure { message: text("no such query"), ..Default::default() };
        let status = OperationStatus { code: 5, message: text("gone"), details: vec![Default::default()] };
        let errors = [
            Error::Invalid(text("wrong")),
            Error::NotFound(text("missing")),
            Error::NamespaceNotFound(text("orders")),
            Error::NamespaceExists(text("orders")),
            Error::Exists(text("twice")),
            started.clone(),
            Error::ActivityStarted { run_id: OwnedRunId(text("run")), request_id: text("request") },
            Error::Precondition(text("not now")),
            Error::NotReady(text("failing")),
            Error::QueryFailed(text("failed"), Some(Box::new(failure))),
            Error::QueryFailed(text("failed"), None),
            Error::Exhausted(ResourceExhaustedCause::RpsLimit, text("slow down")),
            Error::Unavailable(text("away")),
            Error::Unavailable(String::new()),
            Error::DeadlineExceeded(text("late")),
            Error::Unauthenticated(text("who")),
            Error::Denied(text("no")),
            Error::Unimplemented(text("never")),
            Error::InOperation(1, Box::new(started)),
            Error::NotOwner(Shard(Shard::COUNT as u16 - 1)),
            Error::NamespaceNotActive(NamespaceKey(i64::MIN)),
            Error::Relayed(Box::new(status)),
            Error::Damaged(text("no checksum")),
            Error::Internal(text("fault")),
        ];
        for error in &errors {
            assert_eq!(receive(&WireError::from(error.clone()).encode_to_vec()), *error);
        }

        let tested: HashSet<_> = errors.iter().map(discriminant).collect();
        let in_schema = (1..100).filter_map(with_field).map(|bytes| discriminant(&receive(&bytes)));
        assert_eq!(tested, in_schema.collect(), "each kind of error needs a case above");
    }

    #[test]
    fn an_unknown_kind_of_error_leaves_the_outcome_in_doubt() {
        let mut bytes = Vec::new();
        prost::encoding::string::encode(1000, &"from the future".to_owned(), &mut bytes);
        assert!(matches!(receive(&bytes), Error::Unavailable(_)));
    }
}
