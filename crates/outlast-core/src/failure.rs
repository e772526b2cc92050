//! The failures that the server itself makes, and the cutting of one that is too large.

use outlast_proto::api::*;
use prost::Message;

pub fn timeout(message: String, kind: TimeoutType) -> Failure {
    let info = TimeoutFailureInfo { timeout_type: kind.into(), last_heartbeat_details: None };
    let failure_info = Some(FailureInfo::TimeoutFailureInfo(info));
    Failure { message, source: "Server".to_owned(), failure_info, ..Default::default() }
}

pub fn server_failure(message: impl Into<String>) -> Failure {
    from_server(message.into(), ServerFailureInfo { non_retryable: false })
}

/// As [`server_failure`], for a fault that another attempt would only meet again.
pub fn non_retryable_failure(message: impl Into<String>) -> Failure {
    from_server(message.into(), ServerFailureInfo { non_retryable: true })
}

fn from_server(message: String, info: ServerFailureInfo) -> Failure {
    Failure { message, failure_info: Some(FailureInfo::ServerFailureInfo(info)), ..Default::default() }
}

/// A failure that is too large becomes the cause of a server failure, with as much of its text as fits.
pub fn shorten(failure: &Failure, bytes_max: usize) -> Failure {
    if failure.encoded_len() <= bytes_max {
        return failure.clone();
    }
    let mut room = bytes_max;
    let mut cut = |text: &str| {
        let kept = &text[..text.floor_char_boundary(room)];
        room -= kept.len();
        kept.to_owned()
    };
    let failure_info = match &failure.failure_info {
        Some(FailureInfo::ApplicationFailureInfo(info)) => {
            let info = ApplicationFailureInfo {
                r#type: cut(&info.r#type),
                non_retryable: info.non_retryable,
                ..Default::default()
            };
            Some(FailureInfo::ApplicationFailureInfo(info))
        }
        _ => None,
    };
    let cause = Failure {
        failure_info,
        source: cut(&failure.source),
        message: cut(&failure.message),
        stack_trace: cut(&failure.stack_trace),
        ..Default::default()
    };
    Failure { cause: Some(Box::new(cause)), ..server_failure("Failure exceeds size limit.") }
}
